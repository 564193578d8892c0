//! Safetensors files: whole tensors, slices, and headers that are not to be believed.

use fanrail::{Device, ErrorKind, File, Tensor};

use crate::{Scratch, contents, devices, fails, noise, region};

fn image(header: &str, data: &[u8]) -> Vec<u8> {
    [&header.len().to_le_bytes(), header.as_bytes(), data].concat()
}

fn entry(name: &str, dtype: &str, shape: &[usize], start: usize, end: usize) -> String {
    format!(r#""{name}":{{"dtype":"{dtype}","shape":{shape:?},"data_offsets":[{start},{end}]}}"#)
}

fn load(file: &File, device: Device, tensor: &Tensor) -> Vec<u8> {
    let memory = region(device, &vec![0xee; tensor.size() + 6]);
    file.read(&memory, tensor.layout(3).unwrap()).submit().unwrap().wait().unwrap();
    let bytes = contents(&memory);
    assert_eq!([&bytes[..3], &bytes[3 + tensor.size()..]], [[0xee; 3]; 2]);
    bytes[3..3 + tensor.size()].to_vec()
}

#[test]
fn any_slices_of_any_dimensions_load() {
    let (shape, data) = ([3, 1, 4, 5, 6], noise(724, 1));
    let entries = [
        entry("w", "BF16", &shape, 4, 724),
        entry("scalar", "F32", &[], 0, 4),
        entry("empty", "F64", &[0, 1 << 62, 1 << 62], 4, 4),
    ];
    let (_scratch, file) = Scratch::holding(&image(&format!("{{{}}}", entries.join(",")), &data));
    let [scalar, empty, whole] = file.tensors().unwrap().try_into().unwrap();
    assert_eq!(
        (whole.name(), whole.dtype(), whole.shape(), whole.size()),
        ("w", "BF16", &shape[..], 720)
    );
    let mut random = fastrand::Rng::with_seed(1);
    for device in devices() {
        assert_eq!(load(&file, device, &scalar), data[..4]);
        assert!(load(&file, device, &empty.shard(1, 1, 2).unwrap()).is_empty());
        for _ in 0..100 {
            let (mut slice, mut kept) = (whole.clone(), shape.map(|length| 0..length));
            for _ in 0..random.usize(..4) {
                let dimension = random.usize(..shape.len());
                let start = random.usize(..kept[dimension].len().max(1));
                let end = random.usize(start..=kept[dimension].len());
                slice = slice.slice(dimension, start..end).unwrap();
                kept[dimension] = kept[dimension].start + start..kept[dimension].start + end;
            }
            let is_kept = |&element: &usize| {
                let stride = |dimension: usize| shape[dimension + 1..].iter().product::<usize>();
                (0..shape.len()).all(|it| kept[it].contains(&(element / stride(it) % shape[it])))
            };
            let expected = (0..360).filter(is_kept).flat_map(|at| &data[4 + 2 * at..][..2]);
            assert!(load(&file, device, &slice).iter().eq(expected), "{kept:?}");
        }
    }
    assert_eq!(whole.shard(4, 2, 3).unwrap(), whole.slice(4, 4..6).unwrap());
    for (rank, indices) in [0..2, 2..4, 4..5].into_iter().enumerate() {
        assert_eq!(whole.shard(3, rank, 3).unwrap(), whole.slice(3, indices).unwrap());
    }
    fails(whole.shard(0, 0, 0), ErrorKind::OutOfRange, &["no rank 0"]);
    fails(whole.slice(0, 2..4), ErrorKind::OutOfRange, &["2..4"]);
    fails(scalar.slice(0, 0..1), ErrorKind::OutOfRange, &["0 dimensions"]);
}

#[test]
fn a_slice_never_splits_a_byte() {
    let header = format!("{{{}}}", entry("w", "F4", &[2, 4], 0, 4));
    let (_scratch, file) = Scratch::holding(&image(&header, b"abcd"));
    let whole = &file.tensors().unwrap()[0];
    assert_eq!(load(&file, Device::Host, &whole.shard(1, 1, 2).unwrap()), b"bd");
    fails(whole.slice(1, 1..3), ErrorKind::InvalidArgument, &["split a byte"]);
}

#[test]
fn a_truncated_or_lying_header_is_refused() {
    let refused = |bytes: &[u8], kind, words| {
        let (scratch, file) = Scratch::holding(bytes);
        fails(file.tensors(), kind, &[scratch.name(), words]);
        assert!(!file.tensors().unwrap_err().to_string().contains(char::is_control));
    };
    let of = |entries: &[String], len| image(&format!("{{{}}}", entries.join(",")), &vec![0; len]);
    let first = || entry("a", "F32", &[2], 0, 8);
    let sound = of(&[first()], 8);
    (0..sound.len()).for_each(|len| refused(&sound[..len], ErrorKind::ShortFile, "ends at offset"));
    refused(&of(&[entry("a", "U8", &[1 << 60], 0, 1 << 60)], 8), ErrorKind::ShortFile, "");
    for (bytes, words) in [
        (of(&[first()], 9), "no tensor holds"),
        (of(&[entry("a", "F32", &[3], 0, 8)], 8), "invalid shape"),
        (of(&[first(), entry("b", "F32", &[2], 4, 12)], 12), "invalid offset"),
        (of(&[first(), entry("b", "F32", &[2], 12, 20)], 20), "invalid offset"),
        (of(&[entry("a", "U8", &[1 << 40, 1 << 40], 0, 8)], 8), "overflow"),
        (of(&[entry("a", "\\u001b[2J", &[8], 0, 8)], 8), "unknown variant"),
        (image("[1, 2]", b""), "not a sound"),
        ([u64::MAX.to_le_bytes(), [0; 8]].concat(), "its header claims"),
    ] {
        refused(&bytes, ErrorKind::InvalidArgument, words);
    }
}
