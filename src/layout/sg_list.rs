//! A scatter-gather list: a bounded part of a layout that owns its indices, so that it can be given
//! to a copy kernel or sent to a peer.

use serde::{Deserialize, Serialize};

use super::Segment;

/// A segment takes as much room in a list as this many indices.
pub const SEGMENT_ENTRIES: usize = size_of::<Segment>() / size_of::<u32>();

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum SgList {
    /// `count` pages in each layer.
    Pages {
        page_bytes: usize,
        count: u32,
        layers: u32,
        src: SgSide,
        dst: SgSide,
    },
    Segments(#[serde(with = "segment_bytes")] Vec<Segment>),
}

/// Where one side's pages lie: at `offset + layer * layer_stride + index * stride`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SgSide {
    pub offset: usize,
    pub stride: usize,
    pub layer_stride: usize,
    /// Empty means 0, 1, 2 and so on.
    #[serde(with = "index_bytes")]
    pub indices: Vec<u32>,
}

impl SgSide {
    /// `None` if the list has the wrong length, or an offset overflows.
    fn end(&self, page_bytes: usize, count: u32, layers: u32) -> Option<usize> {
        let last = match self.indices.len() {
            0 => count.checked_sub(1)?,
            len if len == count as usize => self.indices.iter().fold(0, |max, &it| max.max(it)),
            _ => return None,
        };
        let layer_start = (layers.checked_sub(1)? as usize).checked_mul(self.layer_stride)?;
        let start = (last as usize).checked_mul(self.stride)?.checked_add(layer_start)?;
        start.checked_add(self.offset)?.checked_add(page_bytes)
    }
}

impl SgList {
    /// The total length. The sum saturates, since the list may come from a peer.
    pub fn bytes(&self) -> usize {
        match self {
            Self::Pages { page_bytes, count, layers, .. } => {
                page_bytes.saturating_mul(*count as usize * *layers as usize)
            }
            Self::Segments(list) => list.iter().fold(0, |sum, it| sum.saturating_add(it.len)),
        }
    }

    /// The entries of its longer list. A segment counts as [`SEGMENT_ENTRIES`].
    pub fn entries(&self) -> usize {
        match self {
            Self::Pages { src, dst, .. } => src.indices.len().max(dst.indices.len()),
            Self::Segments(list) => SEGMENT_ENTRIES * list.len(),
        }
    }

    /// Where the furthest piece ends in the destination, for a list that [fits](Self::fits).
    pub fn dst_end(&self) -> usize {
        match *self {
            Self::Pages { page_bytes, count, layers, ref dst, .. } => {
                dst.end(page_bytes, count, layers).unwrap_or(0)
            }
            Self::Segments(ref list) => list.iter().map(|it| it.dst + it.len).max().unwrap_or(0),
        }
    }

    /// Whether it is well formed, and every piece lies inside memory of these sizes.
    pub fn fits(&self, src_len: usize, dst_len: usize) -> bool {
        let within = |end: Option<usize>, len| end.is_some_and(|end| end <= len);
        match *self {
            Self::Pages { page_bytes, count, layers, ref src, ref dst } => {
                page_bytes > 0
                    && within(src.end(page_bytes, count, layers), src_len)
                    && within(dst.end(page_bytes, count, layers), dst_len)
            }
            Self::Segments(ref list) => list.iter().all(|it| {
                within(it.src.checked_add(it.len), src_len)
                    && within(it.dst.checked_add(it.len), dst_len)
            }),
        }
    }

    /// Splits it into a gather that lays the pieces end to end from `at`, and a scatter from there.
    pub fn through(self, at: usize) -> (Self, Self) {
        match self {
            Self::Pages { page_bytes, count, layers, src, dst } => {
                let layer_stride = page_bytes * count as usize;
                let packed =
                    || SgSide { offset: at, stride: page_bytes, layer_stride, indices: Vec::new() };
                let half = |src, dst| Self::Pages { page_bytes, count, layers, src, dst };
                (half(src, packed()), half(packed(), dst))
            }
            Self::Segments(list) => {
                let halves = list.into_iter().scan(at, |next, segment| {
                    let at = std::mem::replace(next, *next + segment.len);
                    Some((Segment { dst: at, ..segment }, Segment { src: at, ..segment }))
                });
                let (gather, scatter) = halves.unzip();
                (Self::Segments(gather), Self::Segments(scatter))
            }
        }
    }

    /// Every piece, the slow and plain way.
    #[cfg(any(test, fuzzing))]
    pub fn pieces(&self) -> Vec<Segment> {
        let (page_bytes, count, layers, src, dst) = match self {
            Self::Pages { page_bytes, count, layers, src, dst } => {
                (*page_bytes, *count, *layers, src, dst)
            }
            Self::Segments(list) => return list.clone(),
        };
        let piece = |layer: u32, at: u32| {
            let start = |side: &SgSide| {
                let index = side.indices.get(at as usize).unwrap_or(&at);
                side.offset + layer as usize * side.layer_stride + *index as usize * side.stride
            };
            Segment { src: start(src), dst: start(dst), len: page_bytes }
        };
        (0..layers).flat_map(|layer| (0..count).map(move |at| piece(layer, at))).collect()
    }
}

/// The wire format of a list of indices. The first byte is their width: 2, 3 or 4 bytes. The low 16
/// bits of every index follow, little-endian. Then comes the third byte of every index, and then the
/// fourth. Keeping the parts apart lets the compiler convert them with vector instructions.
mod index_bytes {
    use serde::{Deserialize, Deserializer, Serializer, de::Error};

    fn narrow<const HIGH: usize>(list: &[u32]) -> Vec<u8> {
        let mut bytes = vec![2 + HIGH as u8; 1 + (2 + HIGH) * list.len()];
        let (low, high) = bytes[1..].split_at_mut(2 * list.len());
        for (to, index) in low.as_chunks_mut().0.iter_mut().zip(list) {
            *to = (*index as u16).to_le_bytes();
        }
        for (byte, plane) in high.chunks_mut(list.len().max(1)).enumerate() {
            plane
                .iter_mut()
                .zip(list)
                .for_each(|(to, index)| *to = (index >> (16 + 8 * byte)) as u8);
        }
        bytes
    }

    fn widen<const HIGH: usize>(bytes: &[u8]) -> Option<Vec<u32>> {
        let (low, high) = bytes.split_at(bytes.len() / (2 + HIGH) * 2);
        let low = low.as_chunks().0.iter().map(|half| u32::from(u16::from_le_bytes(*half)));
        let mut list: Vec<u32> = low.collect();
        for (byte, plane) in high.chunks(list.len().max(1)).enumerate().take(HIGH) {
            list.iter_mut()
                .zip(plane)
                .for_each(|(index, &it)| *index |= u32::from(it) << (16 + 8 * byte));
        }
        bytes.len().is_multiple_of(2 + HIGH).then_some(list)
    }

    pub fn serialize<S: Serializer>(list: &[u32], serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_bytes(&match list.iter().fold(0, |bits, index| bits | index) {
            ..0x1_0000 => narrow::<0>(list),
            0x1_0000..0x100_0000 => narrow::<1>(list),
            _ => narrow::<2>(list),
        })
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<u32>, D::Error> {
        let list = match <&[u8]>::deserialize(deserializer)? {
            [2, bytes @ ..] => widen::<0>(bytes),
            [3, bytes @ ..] => widen::<1>(bytes),
            [4, bytes @ ..] => widen::<2>(bytes),
            _ => None,
        };
        list.ok_or_else(|| D::Error::custom("not a list of indices"))
    }
}

mod segment_bytes {
    use serde::{Deserialize, Deserializer, Serializer, de::Error};

    use super::Segment;

    pub fn serialize<S: Serializer>(list: &[Segment], serializer: S) -> Result<S::Ok, S::Error> {
        let words: Vec<[usize; 3]> = list.iter().map(|it| [it.src, it.dst, it.len]).collect();
        serializer.serialize_bytes(bytemuck::cast_slice(&words))
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(
        deserializer: D,
    ) -> Result<Vec<Segment>, D::Error> {
        let segment = |bytes: &[u8; 24]| {
            let [src, dst, len] = bytemuck::pod_read_unaligned(bytes);
            Segment { src, dst, len }
        };
        match <&[u8]>::deserialize(deserializer)?.as_chunks() {
            (entries, []) => Ok(entries.iter().map(segment).collect()),
            _ => Err(D::Error::custom("half a segment")),
        }
    }
}
