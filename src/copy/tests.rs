use std::time::Instant;

use fastrand::Rng;
use proptest::prelude::*;

use super::random_ops::{RandomOps, noise, reference, shuffled};
use super::*;
use crate::error::ErrorKind;

pub fn agrees_with_the_reference(seed: u64, copy: impl Fn(&[CopyOp<'_>])) -> bool {
    let rng = &mut Rng::with_seed(seed);
    let ops = rng.usize(0..6);
    let random = RandomOps::random(rng, ops, 4000, 100_000);
    let (source, mut actual) =
        (noise(rng, random.buffer_bytes()), noise(rng, random.buffer_bytes()));
    let mut expected = actual.clone();
    reference(&random.ops(0, 0), &source, &mut expected);
    copy(&random.ops(source.as_ptr() as u64, actual.as_mut_ptr() as u64));
    actual == expected
}

/// Pulls `len` bytes into a buffer of our own.
fn pull_range(pid: u32, from: u64, len: usize) -> crate::Result<()> {
    let (mut bytes, list) = (vec![0u8; len], [Segment { src: 0, dst: 0, len }]);
    // SAFETY: the buffer is that long.
    unsafe {
        pull_from(pid, &[CopyOp::Segments { from, to: bytes.as_mut_ptr() as u64, list: &list }])
    }
}

/// Some sandboxes forbid the call altogether.
fn can_pull() -> bool {
    match pull_range(std::process::id(), b"x".as_ptr() as u64, 1) {
        Err(why) if why.kind() == ErrorKind::Unavailable => {
            crate::os::process::print_line(&format!("skipped: {why}"));
            false
        }
        _ => true,
    }
}

proptest! {
    #[test]
    fn the_cpu_copies_what_the_reference_does(seed: u64) {
        // SAFETY: the random operations stay within their buffers.
        let copy = |ops: &[CopyOp<'_>]| unsafe { copy_on_cpu(ops) };
        prop_assert!(agrees_with_the_reference(seed, copy));
    }
}

#[test]
fn a_pull_copies_what_the_reference_does() {
    if can_pull() {
        // SAFETY: the random operations stay within their buffers.
        let pull = |ops: &[CopyOp<'_>]| unsafe { pull_from(std::process::id(), ops) }.unwrap();
        proptest!(|(seed: u64)| prop_assert!(agrees_with_the_reference(seed, pull)));
    }
}

#[test]
fn a_pull_fails_on_a_missing_process_or_page() {
    use rustix::mm::{MapFlags, MprotectFlags, ProtFlags, mmap_anonymous, mprotect, munmap};
    if !can_pull() {
        return;
    }
    let (us, page) = (std::process::id(), rustix::param::page_size());
    // No process id can be this large.
    assert_eq!(pull_range(i32::MAX as u32, 4096, 1).unwrap_err().kind(), ErrorKind::PeerLost);
    // SAFETY: only a new mapping is touched.
    unsafe {
        let start =
            mmap_anonymous(std::ptr::null_mut(), 2 * page, ProtFlags::READ, MapFlags::PRIVATE)
                .unwrap();
        mprotect(start.byte_add(page), page, MprotectFlags::empty()).unwrap();
        pull_range(us, start as u64, page).unwrap();
        for from in [start as u64 + 1, (start as usize + page) as u64] {
            assert_eq!(pull_range(us, from, page).unwrap_err().kind(), ErrorKind::OutOfRange);
        }
        munmap(start, 2 * page).unwrap();
    }
}

#[test]
#[ignore = "a measurement"]
fn measure_host_copies() {
    const POOL: usize = 512 << 20;
    let (pool, mut slot) = (vec![1u8; POOL], vec![1u8; 2 << 20]);
    for page_bytes in [256, 1024, 8192] {
        let indices = shuffled(&mut Rng::new(), (POOL / page_bytes) as u32);
        let side =
            |base, indices| Side { base, stride: page_bytes as u64, layer_stride: 0, indices };
        let gathers = indices.chunks(slot.len() / page_bytes).map(|list| CopyOp::Pages {
            from: side(pool.as_ptr() as u64, Some(list)),
            to: side(slot.as_mut_ptr() as u64, None),
            page_bytes: page_bytes as u64,
            count: list.len() as u32,
            layers: 1,
        });
        let gathers: Vec<_> = gathers.collect();
        let rate = |copy: &dyn Fn()| {
            let start = Instant::now();
            copy();
            POOL as f64 / start.elapsed().as_nanos() as f64
        };
        // SAFETY: the operations stay within the two buffers.
        let copied = rate(&|| unsafe { copy_on_cpu(&gathers) });
        // SAFETY: as above.
        let pulled = rate(&|| unsafe { pull_from(std::process::id(), &gathers) }.unwrap());
        println!("gathering {page_bytes} B: copy {copied:.1} GB/s, pull {pulled:.1} GB/s");
    }
}
