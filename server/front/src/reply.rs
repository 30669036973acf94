//! Makes each member's reply from the outputs of a whole bundle.

use crate::numbers::{self, Dtype};

pub enum Part<'a> {
    Fixed(&'a [u8]),
    /// An equal share of these bytes.
    Raw(&'a [u8]),
    /// The same, as JSON with the shape of one share.
    Numbers(&'a [u8], Dtype, Vec<usize>),
    /// If the request had an id: this protobuf tag, the id's length and the id.
    IdField(u8),
    /// If the request had an id: the id between these.
    IdBetween(&'a [u8], &'a [u8]),
}

impl Part<'_> {
    /// Whether it can be shared among this many.
    pub fn fits(&self, members: usize) -> bool {
        match self {
            Self::Raw(data) => data.len().is_multiple_of(members),
            Self::Numbers(data, dtype, shape) => {
                data.len() == members * dtype.size() * shape.iter().product::<usize>()
            }
            _ => true,
        }
    }

    /// Roughly, for one of this many.
    pub fn size(&self, members: usize) -> usize {
        match self {
            Self::Fixed(bytes) => bytes.len(),
            Self::Raw(data) => data.len() / members,
            Self::Numbers(data, dtype, _) => data.len() / members / dtype.size() * 12,
            Self::IdField(_) | Self::IdBetween(..) => 48,
        }
    }

    pub fn write(&self, member: usize, members: usize, id: &[u8], out: &mut Vec<u8>) {
        let share = |length: usize| member * (length / members)..(member + 1) * (length / members);
        match self {
            Self::Fixed(bytes) => out.extend_from_slice(bytes),
            Self::Raw(data) => out.extend_from_slice(&data[share(data.len())]),
            Self::Numbers(data, dtype, shape) => {
                numbers::write(&data[share(data.len())], *dtype, shape, out);
            }
            _ if id.is_empty() => {}
            Self::IdField(tag) => {
                out.push(*tag);
                let mut length = id.len();
                while length >= 0x80 {
                    out.push(length as u8 | 0x80);
                    length >>= 7;
                }
                out.push(length as u8);
                out.extend_from_slice(id);
            }
            Self::IdBetween(before, after) => out.extend([*before, id, *after].concat()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_member_gets_its_own_share_and_id() {
        let numbers = Part::Numbers(&[1, 2, 3, 4], Dtype::Unsigned(1), vec![2]);
        let parts = [Part::Fixed(b"y="), Part::Raw(b"aabb"), numbers, Part::IdField(b'#')];
        let reply = |member, id: &[u8]| {
            let mut out = Vec::new();
            parts.iter().for_each(|part| part.write(member, 2, id, &mut out));
            out
        };
        assert_eq!(reply(0, b""), b"y=aa[1,2]");
        assert_eq!(reply(1, &[b'i'; 200]), [&b"y=bb[3,4]#\xC8\x01"[..], &[b'i'; 200]].concat());
        assert!(parts.iter().all(|part| part.fits(2)) && !parts[2].fits(1));
    }
}
