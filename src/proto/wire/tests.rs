use proptest::collection::vec;
use proptest::prelude::*;

use super::{Hosts, IpRoute, *};
use crate::ErrorKind;
use crate::limits::{NAME_BYTES, RAILS};
use crate::types::{Access, Device, ExportId, TicketId};

fn largest_contact() -> PublicAddress {
    let text = "é".repeat(NAME_BYTES / 2);
    PublicAddress {
        versions: (VERSION, u16::MAX),
        engine: [0xff; 16],
        fabric: text.clone(),
        endpoints: vec![vec![0xff; ENDPOINT_NAME_BYTES]; PRIMARY_ENDPOINTS],
        name: text.clone(),
        listen_address: text,
        extra: vec![0xff; NAME_BYTES],
        hosts: Some(Hosts { network: u64::MAX, addresses: vec![[0xff; 16].into(); 15] }),
        standby_endpoints: vec![
            vec![0xff; STANDBY_BYTES / 30];
            CONTROL_ENDPOINTS - PRIMARY_ENDPOINTS
        ],
    }
}

fn largest_address() -> Address {
    Credential::AddressKey(Key(vec![0xab; Key::RANDOM_BYTES])).own_address(largest_contact())
}

#[test]
fn an_address_survives_its_text_form_and_stray_spaces() {
    let address = largest_address();
    let text = address.to_string();
    assert!(text.len() <= Address::TEXT_BYTES && Address::is_meant(&text));
    assert_eq!(format!(" {text}\r\n").parse::<Address>().unwrap(), address);
    assert!(!Address::is_meant("fanrail1:7400"));
}

#[test]
fn any_one_changed_or_missing_character_is_refused() {
    let text = largest_address().to_string();
    for at in 0..text.len() {
        let other = if &text[at..=at] == "A" { "B" } else { "A" };
        for garbled in [&text[..at], &format!("{}{other}{}", &text[..at], &text[at + 1..])] {
            assert_eq!(garbled.parse::<Address>().unwrap_err().kind(), ErrorKind::InvalidAddress);
        }
    }
}

#[test]
fn the_largest_frames_and_messages_fit() {
    let hello = Hello {
        from: largest_contact(),
        to: [0xff; 16],
        tag: "t".repeat(NAME_BYTES),
        ip_route: Some(IpRoute { local: [0xff; 16].into(), remote: [0xff; 16].into() }),
        nonce: u64::MAX,
        echo: Some(u64::MAX),
        settled: true,
        features: u64::MAX,
        extra: vec![0xff; NAME_BYTES],
    };
    let header = Header {
        session: u64::MAX,
        sender: u64::MAX,
        sequence: u64::MAX,
        ack: u64::MAX,
        ping: true,
    };
    let pair = EndpointPair { from: 1, to: 1 };
    let hello = Frame::Hello(pair, Box::new(hello), [0xff; 16]);
    assert!(
        hello.encode(&mut [0; FRAME_BYTES]).len() <= 4096,
        "a greeting must fit the shortest frame"
    );
    for frame in [hello, Frame::Stream(pair, header, &[7; FRAME_BYTES - HEADER_BYTES])] {
        assert_eq!(Frame::decode(frame.encode(&mut [0; FRAME_BYTES])), Some(frame.clone()));
    }

    let endpoint = vec![0xff; ENDPOINT_NAME_BYTES];
    let rail = RailEndpoint {
        endpoint,
        scratch_base: u64::MAX,
        scratch_key: u64::MAX,
        key_mask: u64::MAX,
    };
    let endpoints = ControlMessage::Endpoints(
        63,
        Endpoints { epoch: u64::MAX, rails: vec![Some(rail); RAILS] },
    );
    let bytes = endpoints.encode(Vec::new());
    assert!(bytes.len() <= FRAME_BYTES - HEADER_BYTES);
    assert_eq!(ControlMessage::decode(&mut &bytes[..]), Some(endpoints));
}

#[test]
fn a_listing_that_would_overflow_an_address_is_refused() {
    let export = |base| RegionDescriptor {
        id: ExportId(1),
        name: String::new(),
        address: 0,
        len: 16,
        base,
        device: Device::Host,
        access: Access::Write,
        needs_ticket: false,
        workers: 1,
        paths: RegionPaths::default(),
    };
    let decode = |base| {
        ControlMessage::decode(&mut &ControlMessage::Export(export(base)).encode(Vec::new())[..])
    };
    assert!(decode(u64::MAX - 16).is_some());
    assert!(decode(u64::MAX - 15).is_none());
}

#[test]
fn a_message_of_any_length_ends_where_it_should() {
    for len in [0, 200, 65_529, 65_530, 65_531, 200_000] {
        let message = ControlMessage::AppData { bytes: vec![7; len], last: Some(Envelope::Plain) };
        let bytes = message.encode(Vec::new());
        let mut rest = &bytes[..];
        assert_eq!((ControlMessage::decode(&mut rest), rest.len()), (Some(message), 0));
        assert_eq!(ControlMessage::decode(&mut &bytes[..bytes.len() - 1]), None);
    }
}

#[test]
fn a_later_releases_causes_and_refusals_are_still_failures() {
    let mut bytes = ControlMessage::Released(TicketId(1), Err(Cause::Other)).encode(Vec::new());
    *bytes.last_mut().unwrap() = 100;
    let expected = ControlMessage::Released(TicketId(1), Err(Cause::Unknown));
    assert_eq!(ControlMessage::decode(&mut &bytes[..]), Some(expected));
    assert_eq!(Cause::Unknown.explain(), Cause::Other.explain());

    let refusal = |why| Frame::Refuse { nonce: 1, why };
    let mut bytes = refusal(Refusal::Tag("text".into())).encode(&mut [0; FRAME_BYTES]).to_vec();
    bytes[6] = 100;
    assert_eq!(Frame::decode(&bytes), Some(refusal(Refusal::Unknown)));
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(3000))]

    /// Small bytes, because they are the valid tags and lengths.
    #[test]
    fn the_fuzz_targets_hold_on_random_input(bytes in vec(prop_oneof![4 => 0..30u8, 1 => any::<u8>()], 0..200)) {
        crate::fuzz::parsers(&bytes);
        crate::fuzz::session(&bytes);
        crate::fuzz::chunk(&bytes);
        crate::fuzz::ticket(&bytes);
    }
}
