//! Entry points for the fuzzers in `fuzz/`, which the tests also run on random input.

use base64::Engine as _;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;

use crate::layout::{Geometry, Pages, Segment, SgList};
use crate::os::clock::{MILLISECOND, Nanos};
use crate::os::outcome;
use crate::proto::Tuning;
use crate::proto::control::{ControlPlane, Identity};
use crate::proto::coverage::Coverage;
use crate::proto::events::{Dial, FromControl, FromWorker, PeerEvent, ToControl, ToWorker};
use crate::proto::io::{Capabilities, ControlTransport, Dest};
use crate::proto::submission::Part;
use crate::proto::wire::{
    Address, Chunk, ControlMessage, Credential, EndpointPair, Endpoints, FRAME_BYTES, Frame,
    HEADER_BYTES, Header, Key, PublicAddress, TicketScope, VERSION,
};
use crate::runtime::dial::read_address;
use crate::types::{Direction, PeerState, RegionId};

/// The checks that visit every page leave out longer lists.
const VISITED_PAGES: usize = 1024;

/// Frames, messages, address strings and a listener's reply: whatever parses must encode to
/// something that parses to the same.
pub fn parsers(bytes: &[u8]) {
    let framed = [b"FR", &VERSION.to_le_bytes(), bytes].concat();
    if let Some(frame) = Frame::decode(&framed).filter(|_| framed.len() <= FRAME_BYTES) {
        assert_eq!(Frame::decode(frame.encode(&mut [0; FRAME_BYTES])), Some(frame));
    }
    if let Some(message) = ControlMessage::decode(&mut &with_length(bytes)[..]) {
        let again = message.encode(Vec::new());
        assert_eq!(ControlMessage::decode(&mut &again[..]), Some(message));
    }
    // With a right checksum too, or the fields behind it would never be reached.
    let summed = [bytes, &crc32fast::hash(bytes).to_le_bytes()].concat();
    let text = format!("fanrail1:{}\n", URL_SAFE_NO_PAD.encode(summed));
    for mut reply in [bytes, text.as_bytes()] {
        if let Ok(Some(Ok(address))) = read_address(&mut reply, &mut Vec::new()) {
            assert_eq!(address.to_string().parse::<Address>().ok(), Some(address));
        }
    }
}

/// Random bytes would seldom start with a length that fits them.
fn with_length(body: &[u8]) -> Vec<u8> {
    [&u16::try_from(body.len()).unwrap_or(u16::MAX).to_le_bytes(), body].concat()
}

/// The header of a chunk. A copy touches whatever its lists name, so their bounds must be exact.
pub fn chunk(bytes: &[u8]) {
    let Some(chunk) = Chunk::decode(bytes) else { return };
    let again = postcard::to_stdvec(&chunk).expect("a chunk always encodes");
    assert_eq!(Chunk::decode(&again).as_ref(), Some(&chunk));
    let lists = chunk.runs.iter().map(|run| &run.sg_list);
    for list in lists.filter(|list| list.fits(usize::MAX, usize::MAX)) {
        if matches!(*list, SgList::Pages { count, layers, .. }
            if count as usize * layers as usize > VISITED_PAGES)
        {
            continue;
        }
        let pieces = list.pieces();
        let end = |start: fn(&Segment) -> usize| {
            pieces.iter().map(|piece| start(piece) + piece.len).max().unwrap_or(0)
        };
        let (src, dst) = (end(|piece| piece.src), end(|piece| piece.dst));
        assert!(list.fits(src, dst) && list.dst_end() == dst);
        assert!(src == 0 || !list.fits(src - 1, dst));
        assert!(dst == 0 || !list.fits(src, dst - 1));
        assert_eq!(list.bytes(), pieces.iter().map(|it| it.len).fold(0, usize::saturating_add));
    }
}

/// A peer's ticket, followed by our transfers under it. The ticket must permit no transfer that
/// has a byte outside its pages.
pub fn ticket(bytes: &[u8]) {
    let Ok((scope, rest)) = postcard::take_from_bytes::<TicketScope>(bytes) else { return };
    let Some(named) = scope.pages().filter(|_| scope.is_well_formed()) else { return };
    let layers = named.layers();
    let pages = layers.iter().flat_map(|layer| named.ranges(layer).map(|it| (layer.export, it)));
    let pages: Vec<_> = pages.take(VISITED_PAGES + 1).collect();
    let direction = if scope.allows(Direction::Write) { Direction::Write } else { Direction::Read };

    let mut coverage = Coverage::new(scope.clone());
    for &[which, left_out, is_last, ref changes @ ..] in rest.as_chunks::<9>().0 {
        // Only a transfer that resembles one of the ticket's sets gets past the first comparison.
        let Some(set) = named.sets.get(usize::from(which % 4)) else { return };
        let change =
            |at: usize, of: usize| of.saturating_add_signed(changes[at].cast_signed().into());
        let ours = Geometry {
            page_bytes: change(0, set.geometry.page_bytes.min(64)),
            offset: change(1, set.geometry.offset),
            stride: change(2, set.geometry.stride),
            layers: change(3, set.geometry.layers).min(8),
            layer_stride: change(4, set.geometry.layer_stride),
        };
        let kept = named.list(set.list).iter().zip(0..8).filter(|it| left_out >> it.1 & 1 == 0);
        let list: Vec<_> = kept.map(|(page, _)| page ^ u32::from(changes[5])).collect();
        let layout = Pages::new(ours.page_bytes, &list, &list)
            .strides(ours.stride, ours.stride)
            .offsets(ours.offset, ours.offset)
            .layers(ours.layers, ours.layer_stride, ours.layer_stride);
        let part =
            Part { local: RegionId(0), remote: set.export, layout: layout.into(), source: None };
        let is_valid = part.layout.check(1 << 48, 1 << 48).and_then(|_| part.layout.check_pieces());
        if is_valid.is_err()
            || coverage.claim(direction, &[part], is_last != 0).is_err()
            || pages.len() > VISITED_PAGES
        {
            return;
        }
        let moved = (0..ours.layers).flat_map(|at| list.iter().map(move |&it| ours.bytes(at, it)));
        for byte in moved.flatten() {
            assert!(pages.iter().any(|it| it.0 == set.export && it.1.contains(&byte)));
        }
        if is_last != 0 {
            return;
        }
    }
}

#[derive(Default)]
struct Loopback(Vec<Vec<u8>>);

impl ControlTransport for Loopback {
    fn capabilities(&self) -> Capabilities {
        Capabilities { frame_bytes: FRAME_BYTES, ..Capabilities::default() }
    }

    fn endpoint_names(&self) -> Vec<Vec<u8>> {
        vec![vec![0]]
    }

    fn resolve(&mut self, _: usize, _: &[u8]) -> Option<Dest> {
        Some(Dest(0))
    }

    fn release(&mut self, _: usize, _: Dest) {}

    fn send(&mut self, _: usize, _: Dest, frame: &[u8]) -> bool {
        self.0.push(frame.to_vec());
        true
    }
}

/// An admitted peer sends any messages in any order. The control must not panic, and must be able to
/// end the session.
pub fn session(bytes: &[u8]) {
    let public_address = PublicAddress {
        extra: Vec::new(),
        standby_endpoints: Vec::new(),
        hosts: None,
        versions: (VERSION, VERSION),
        engine: [1; 16],
        fabric: String::new(),
        endpoints: Loopback::default().endpoint_names(),
        name: String::new(),
        listen_address: String::new(),
    };
    let (nics, tag) = Default::default();
    let key = Key(vec![0]);
    let credential = Credential::Secret(key.clone());
    let me = Identity {
        public_address: public_address.clone(),
        nics,
        tag,
        credential,
        seed: key.clone(),
    };
    let mut control = ControlPlane::new(Box::<Loopback>::default(), me, Tuning::default(), 0);
    let mut now = 0;
    control.handle(
        ToControl::FromWorker(0, FromWorker::Opened(Endpoints { epoch: 1, rails: vec![None] })),
        now,
    );

    // The engine admits itself, which shows us the session's name. Then we speak for it.
    let deadline = now + Tuning::default().connect_timeout;
    let dial = Dial { public_address, key: Some(key), ip_route: None, listener: None, deadline };
    control.handle(ToControl::Connect(dial, outcome::promise().0), now);
    let session = loop {
        step(&mut control, &mut now, MILLISECOND);
        let frames = std::mem::take(&mut control.transport.0);
        let mut decoded = frames.iter().filter_map(|frame| Frame::decode(frame));
        match decoded
            .find_map(|it| if let Frame::Stream(_, header, _) = it { Some(header) } else { None })
        {
            Some(header) => break header.session,
            None => frames.iter().for_each(|frame| _ = control.receive(frame, now)),
        }
    };
    let mut is_gone = false;
    for (sequence, payload) in
        bytes.split(|&byte| byte == 0xfe).filter(|it| !it.is_empty()).enumerate()
    {
        let header =
            Header { session, sender: session, sequence: sequence as u64, ack: 0, ping: false };
        let payload: Vec<u8> = payload.split(|&byte| byte == 0xfd).flat_map(with_length).collect();
        let frame = Frame::Stream(
            EndpointPair::default(),
            header,
            &payload[..payload.len().min(FRAME_BYTES - HEADER_BYTES)],
        );
        control.receive(frame.encode(&mut [0; FRAME_BYTES]), now);
        is_gone |= step(&mut control, &mut now, MILLISECOND);
    }
    control.close(now);
    for _ in 0..3 {
        is_gone |= step(&mut control, &mut now, 1000 * MILLISECOND);
    }
    assert!(is_gone && control.has_said_goodbye(now));
}

/// Plays the worker. Returns whether the peer went.
fn step(control: &mut ControlPlane<Loopback>, now: &mut Nanos, time: Nanos) -> bool {
    *now += time;
    control.flush(*now);
    let mut is_gone = false;
    for output in std::mem::take(&mut control.outputs) {
        let event = match output {
            FromControl::ToWorker(_, ToWorker::Stop(peer, scope, _)) => {
                FromWorker::Stopped(peer, scope)
            }
            FromControl::ToWorker(_, ToWorker::Fence(_, epoch)) => FromWorker::Closed(epoch),
            other => {
                is_gone |=
                    matches!(other, FromControl::Peer(_, PeerEvent::State(PeerState::Gone, _)));
                continue;
            }
        };
        control.handle(ToControl::FromWorker(0, event), *now);
    }
    is_gone
}
