//! The verbs back end, for InfiniBand and RoCE. libibverbs is loaded at run time.
//!
//! [`provider`] finds the ports. [`control`] sends frames as datagrams. [`rails`] moves bytes over
//! reliable-connected queue pairs: each [`rail`] has [`outbound`] connections for our operations and
//! [`inbound`] ones for the peers', which [`handshake`] sets up. [`flush`] makes arrivals visible to
//! a GPU, and [`helpers`] makes the calls that can block.

#[cfg(test)]
mod abi_test;
mod address;
mod connection;
mod control;
mod datagrams;
#[cfg(test)]
mod device_test;
mod flush;
mod fragments;
mod handshake;
mod helpers;
mod inbound;
mod library;
mod objects;
mod outbound;
mod port;
mod port_facts;
mod provider;
mod queue_pair;
mod rail;
mod rails;
mod registry;
mod sys;

#[cfg(all(test, feature = "doctor"))]
pub use self::port_facts::tests::port as port_with;
pub use self::provider::Provider;
#[cfg(feature = "doctor")]
pub use self::{
    address::{LocalPort, Network, mtu_bytes},
    port_facts::PortFacts,
    provider::{FoundPort, survey},
};
