//! What a port reports of itself, and which of its GIDs and partitions we use.

use std::net::{IpAddr, Ipv6Addr};
use std::{fmt, io};

use serde::{Deserialize, Serialize};

use super::address::{LocalPort, Network, PortAddress, floating_lid};
use super::objects::Context;
use super::sys::*;
use crate::net::backend::PathOptions;

/// The bit of a partition key that makes its holder a full member.
const FULL_MEMBER: u16 = 0x8000;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Gid {
    pub index: u8,
    pub address: Ipv6Addr,
    pub network: Network,
    /// An interface of our network namespace has this address. A container also sees the GIDs of
    /// others that share the device, and cannot use them.
    pub is_ours: bool,
}

impl Gid {
    pub fn is_routable(&self) -> bool {
        self.network == Network::RoceV2 && !self.address.is_unicast_link_local()
    }
}

impl fmt::Display for Gid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "GID {} ({}, {})", self.index, self.network, self.address.to_canonical())
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PortFacts {
    pub number: u8,
    /// An `ibv_port_state`.
    pub state: u32,
    pub is_ethernet: bool,
    pub lid: u16,
    /// Each an `ibv_mtu`.
    pub mtu: u8,
    pub most_mtu: u8,
    pub needs_grh: bool,
    pub gids: Vec<Gid>,
    /// The table of partition keys. It is read only if a partition is asked for.
    pub partitions: Vec<u16>,
}

impl PortFacts {
    pub(super) fn read(context: &Context, number: u8, options: &PathOptions) -> io::Result<Self> {
        let port = context.port(number)?;
        let is_ethernet = port.link_layer == IBV_LINK_LAYER_ETHERNET;
        let interfaces = if is_ethernet { if_addrs::get_if_addrs()? } else { Vec::new() };
        let ours: Vec<IpAddr> = interfaces.iter().map(if_addrs::Interface::ip).collect();
        let describe = |entry: &ibv_gid_entry| {
            let address = Ipv6Addr::from(entry.gid.0);
            let network = match entry.gid_type {
                IBV_GID_TYPE_ROCE_V2 => Network::RoceV2,
                IBV_GID_TYPE_ROCE_V1 => Network::RoceV1,
                _ if is_ethernet => Network::RoceV1,
                _ => Network::InfiniBand,
            };
            let is_ours = ours.contains(&address.to_canonical());
            // A path has eight bits for the index.
            let index = entry.gid_index.try_into().ok()?;
            // An unassigned entry has only a prefix.
            (entry.port_num == u32::from(number) && entry.gid.0[8..] != [0; 8]).then_some(Gid {
                index,
                address,
                network,
                is_ours,
            })
        };
        let keys = 0..options.partition.map_or(0, |_| port.pkey_tbl_len);
        Ok(Self {
            number,
            state: port.state,
            is_ethernet,
            lid: port.lid,
            mtu: (port.active_mtu as u8).clamp(IBV_MTU_256, IBV_MTU_4096),
            most_mtu: (port.max_mtu as u8).clamp(IBV_MTU_256, IBV_MTU_4096),
            needs_grh: port.flags & IBV_QPF_GRH_REQUIRED != 0,
            gids: context.gids()?.iter().filter_map(describe).collect(),
            partitions: keys
                .map(|it| context.partition_key(number, it))
                .collect::<Result<_, _>>()?,
        })
    }

    pub fn has_link(&self) -> bool {
        self.state > IBV_PORT_DOWN
    }

    /// On RoCE the best is of version 2, routable, ours, and IPv4, in that order of importance. On
    /// InfiniBand it is the one that a router can reach, or else the first.
    fn best_gid(&self) -> Option<&Gid> {
        self.gids.iter().min_by_key(|gid| {
            let merits = match gid.network {
                Network::InfiniBand => {
                    [gid.index == 1 && floating_lid(&gid.address.octets()) != 0; 4]
                }
                network => [
                    network == Network::RoceV2,
                    gid.is_routable() && gid.is_ours,
                    gid.is_routable(),
                    gid.address.to_ipv4_mapped().is_some(),
                ],
            };
            (std::cmp::Reverse(merits), gid.index)
        })
    }

    pub fn gid(&self, options: &PathOptions) -> Result<&Gid, String> {
        let Some(index) = options.gid_index else {
            return self.best_gid().ok_or_else(|| "it has no GID".into());
        };
        self.gids.iter().find(|gid| gid.index == index).ok_or_else(|| {
            let all: Vec<String> = self.gids.iter().map(Gid::to_string).collect();
            format!("it has no GID {index} (FANRAIL_GID_INDEX), but only: {}", all.join(", "))
        })
    }

    fn partition_index(&self, options: &PathOptions) -> Result<u16, String> {
        let Some(wanted) = options.partition else { return Ok(0) };
        let find = |key| self.partitions.iter().position(|&it| it == key);
        // Limited members can talk only to full ones.
        find(wanted | FULL_MEMBER).or(find(wanted)).map(|index| index as u16).ok_or_else(|| {
            let used = self.partitions.iter().filter(|&key| key & !FULL_MEMBER != 0);
            let used: Vec<String> = used.map(|key| format!("{key:#06x}")).collect();
            format!(
                "it is not in partition {wanted:#06x} (FANRAIL_PARTITION), but in {}",
                used.join(", ")
            )
        })
    }

    /// How to use the port with this GID. The error says why we cannot.
    pub fn configure(&self, gid: &Gid, options: &PathOptions) -> Result<LocalPort, String> {
        let Self { number, lid, mtu, needs_grh, .. } = *self;
        let address =
            PortAddress { network: gid.network, gid: gid.address.octets(), lid, mtu, needs_grh };
        let partition_index = self.partition_index(options)?;
        Ok(LocalPort { number, address, gid_index: gid.index, partition_index, options: *options })
    }

    /// How to use the port now. The error says why we cannot.
    pub fn choose(&self, options: &PathOptions) -> Result<LocalPort, String> {
        match self.state {
            // A deferring link is recovering from an error, and no event says when it has.
            IBV_PORT_ACTIVE | IBV_PORT_ACTIVE_DEFER => self.configure(self.gid(options)?, options),
            _ if self.has_link() => {
                Err("its link is up, but no subnet manager has activated it".into())
            }
            _ => Err("its link is down".into()),
        }
    }
}

#[cfg(test)]
pub mod tests {
    use super::*;
    use Network::*;

    /// An active port. An address that starts with `!` belongs to another container.
    pub fn port(gids: &[(Network, &str)]) -> PortFacts {
        let gid = |(index, &(network, text)): (u8, &(Network, &str))| {
            let address = text.trim_start_matches('!').parse().unwrap();
            Gid { index, address, network, is_ours: !text.starts_with('!') }
        };
        PortFacts {
            number: 1,
            state: IBV_PORT_ACTIVE,
            is_ethernet: gids.iter().all(|it| it.0 != InfiniBand),
            lid: 0,
            mtu: IBV_MTU_4096,
            most_mtu: IBV_MTU_4096,
            needs_grh: false,
            gids: (0..).zip(gids).map(gid).collect(),
            partitions: vec![0x7fff, 0x0005, 0x8005, 0x0006, 0],
        }
    }

    #[test]
    fn roce_v2_and_a_routable_address_come_first() {
        let best_last = [
            (RoceV1, "fe80::1"),
            (RoceV1, "::ffff:10.0.0.1"),
            (RoceV2, "fe80::1"),
            (RoceV2, "!::ffff:10.0.0.9"),
            (RoceV2, "fd00::1"),
            (RoceV2, "::ffff:10.0.0.1"),
        ];
        let chosen = |gids: &[_]| port(gids).choose(&PathOptions::default()).unwrap().gid_index;
        for count in 1..=best_last.len() {
            let mut gids = best_last[..count].to_vec();
            assert_eq!(usize::from(chosen(&gids)), count - 1);
            gids.reverse();
            assert_eq!(chosen(&gids), 0);
        }
        assert_eq!(chosen(&[(InfiniBand, "fe80::1"), (InfiniBand, "fe80::2")]), 0);
        assert_eq!(chosen(&[(InfiniBand, "fe80::1"), (InfiniBand, "fe80:0:c000:1::1")]), 1);
    }

    #[test]
    fn a_setting_overrides_the_choice_or_is_refused_with_what_there_is() {
        let port = port(&[(RoceV1, "fe80::1"), (RoceV2, "::ffff:10.0.0.1")]);
        let with = |gid_index, partition| {
            let chosen = port.choose(&PathOptions { gid_index, partition, ..Default::default() });
            chosen.map(|it| (it.gid_index, it.partition_index))
        };
        assert_eq!(with(Some(0), None), Ok((0, 0)));
        assert_eq!(with(None, Some(5)), Ok((1, 2)), "full membership comes first");
        assert_eq!(with(None, Some(6)), Ok((1, 3)));
        assert!(with(Some(3), None).unwrap_err().contains("GID 1 (RoCE v2, 10.0.0.1)"));
        assert!(with(None, Some(7)).unwrap_err().ends_with("0x7fff, 0x0005, 0x8005, 0x0006"));
    }

    #[test]
    fn a_port_that_is_not_active_says_why() {
        let why = |state| {
            PortFacts { state, ..port(&[(InfiniBand, "fe80::1")]) }.choose(&PathOptions::default())
        };
        assert!(why(1).unwrap_err().contains("down"));
        assert!(why(2).unwrap_err().contains("subnet manager"));
        assert_eq!(why(IBV_PORT_ACTIVE_DEFER), why(IBV_PORT_ACTIVE));
    }
}
