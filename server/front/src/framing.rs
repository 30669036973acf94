//! gRPC's own syntax: messages with a length before them, their compression, and the timeout.

use crate::status::{INTERNAL, RESOURCE_EXHAUSTED, Status, UNIMPLEMENTED};
use bytes::{Buf, Bytes};
use flate2::read::{MultiGzDecoder, ZlibDecoder};
use std::io::Read;
use std::time::Duration;

pub const PREFIX_BYTES: usize = 5;

#[derive(Debug, PartialEq)]
pub struct Message {
    pub is_compressed: bool,
    pub data: Bytes,
}

/// Puts messages together from chunks that are cut anywhere.
#[derive(Default)]
pub struct Deframer {
    prefix: [u8; PREFIX_BYTES],
    prefix_filled: usize,
    partial: Vec<u8>,
}

impl Deframer {
    /// Takes from `chunk` until a message is whole, or else all of it.
    pub fn take(&mut self, chunk: &mut Bytes, most: usize) -> Result<Option<Message>, Status> {
        let count = chunk.len().min(PREFIX_BYTES - self.prefix_filled);
        chunk.copy_to_slice(&mut self.prefix[self.prefix_filled..][..count]);
        self.prefix_filled += count;
        if self.prefix_filled < PREFIX_BYTES {
            return Ok(None);
        }
        let [flag, length @ ..] = self.prefix;
        let length = u32::from_be_bytes(length) as usize;
        if flag > 1 {
            return Err(Status::new(INTERNAL, "the message is not framed as gRPC's are"));
        }
        if length > most {
            let text =
                format!("the request of {length} bytes is larger than the limit of {most} bytes");
            return Err(Status::new(RESOURCE_EXHAUSTED, text));
        }
        let mut data = chunk.split_to(chunk.len().min(length - self.partial.len()));
        if data.len() < length {
            // A promise of a large message reserves little, until some of it has come.
            let room = length.min((self.partial.len() + data.len()).saturating_mul(64));
            if self.partial.capacity() < self.partial.len() + data.len() {
                self.partial.reserve_exact(room - self.partial.len());
            }
            self.partial.extend_from_slice(&data);
            if self.partial.len() < length {
                return Ok(None);
            }
            data = std::mem::take(&mut self.partial).into();
        }
        self.prefix_filled = 0;
        Ok(Some(Message { is_compressed: flag == 1, data }))
    }

    pub fn held_bytes(&self) -> usize {
        self.partial.len()
    }

    pub fn is_between_messages(&self) -> bool {
        self.prefix_filled == 0
    }
}

/// Room for a message's prefix, which `seal` fills in.
pub fn unsealed(capacity: usize) -> Vec<u8> {
    let mut message = Vec::with_capacity(PREFIX_BYTES + capacity);
    message.resize(PREFIX_BYTES, 0);
    message
}

pub fn seal(message: &mut [u8]) -> Result<(), Status> {
    let length = u32::try_from(message.len() - PREFIX_BYTES)
        .map_err(|_| Status::new(RESOURCE_EXHAUSTED, "the reply is over gRPC's limit of 4 GiB"))?;
    message[1..PREFIX_BYTES].copy_from_slice(&length.to_be_bytes());
    Ok(())
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Encoding {
    Identity,
    Gzip,
    Deflate,
}

impl Encoding {
    pub fn named(name: Option<&[u8]>) -> Result<Self, Status> {
        match name {
            None | Some(b"identity") => Ok(Self::Identity),
            Some(b"gzip") => Ok(Self::Gzip),
            Some(b"deflate") => Ok(Self::Deflate),
            Some(_) => {
                let mut status =
                    Status::new(UNIMPLEMENTED, "the grpc-encoding is neither gzip nor deflate");
                let accepted = "identity,gzip,deflate".parse().expect("it is ASCII");
                status.trailers.insert("grpc-accept-encoding", accepted);
                Err(status)
            }
        }
    }

    /// `hold` is told each size that the result grows to, and may refuse it.
    pub fn inflate(
        self,
        data: &[u8],
        most: usize,
        mut hold: impl FnMut(usize) -> Result<(), Status>,
    ) -> Result<Bytes, Status> {
        let mut reader: Box<dyn Read> = match self {
            Self::Identity => {
                return Err(Status::new(INTERNAL, "a compressed message has no grpc-encoding"));
            }
            Self::Gzip => Box::new(MultiGzDecoder::new(data)),
            Self::Deflate => Box::new(ZlibDecoder::new(data)),
        };
        let mut inflated = Vec::new();
        loop {
            let count = (&mut reader).take(1 << 20).read_to_end(&mut inflated);
            if count.map_err(|_| Status::new(INTERNAL, "the message cannot be inflated"))? == 0 {
                return Ok(inflated.into());
            }
            if inflated.len() > most {
                let text = format!("the inflated request is larger than the limit of {most} bytes");
                return Err(Status::new(RESOURCE_EXHAUSTED, text));
            }
            hold(inflated.len())?;
        }
    }
}

/// A `grpc-timeout`. One that is malformed, or decades long, is none.
pub fn timeout(header: &[u8]) -> Option<Duration> {
    let (unit, digits) = header.split_last()?;
    if !digits.iter().all(u8::is_ascii_digit) {
        return None;
    }
    let count: u32 = std::str::from_utf8(digits).ok()?.parse().ok()?;
    let unit = match unit {
        b'H' => Duration::from_secs(3600),
        b'M' => Duration::from_secs(60),
        b'S' => Duration::from_secs(1),
        b'm' => Duration::from_millis(1),
        b'u' => Duration::from_micros(1),
        b'n' => Duration::from_nanos(1),
        _ => return None,
    };
    Some(unit * count).filter(|timeout| timeout.as_secs() < 1_000_000_000)
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::io::Write;

    #[test]
    fn messages_are_the_same_wherever_the_chunks_are_cut() {
        let wire = b"\0\0\0\0\x03abc\0\0\0\0\0\x01\0\0\0\x01z";
        for size in 1..=wire.len() {
            let (mut deframer, mut messages) = (Deframer::default(), Vec::new());
            for chunk in wire.chunks(size) {
                let mut chunk = Bytes::copy_from_slice(chunk);
                while let Some(message) = deframer.take(&mut chunk, 3).unwrap() {
                    messages.push((message.is_compressed, message.data));
                }
            }
            assert_eq!(messages, [(false, "abc".into()), (false, "".into()), (true, "z".into())]);
            assert!(deframer.is_between_messages());
        }
    }

    #[test]
    fn a_message_past_the_limit_is_refused_by_its_prefix_or_as_it_inflates() {
        let refusal = Deframer::default().take(&mut Bytes::from_static(b"\0\0\0\0\x04"), 3);
        assert_eq!(refusal.unwrap_err().code, RESOURCE_EXHAUSTED);
        let mut packer = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
        packer.write_all(&[7; 1000]).unwrap();
        let packed = packer.finish().unwrap();
        let inflate = |data, most| Encoding::Gzip.inflate(data, most, |_| Ok(()));
        assert_eq!(inflate(&packed, 1000).unwrap(), &[7; 1000][..]);
        assert_eq!(inflate(&packed, 999).unwrap_err().code, RESOURCE_EXHAUSTED);
        assert_eq!(inflate(&packed[..packed.len() - 1], 1000).unwrap_err().code, INTERNAL);
    }

    #[test]
    fn timeouts() {
        assert_eq!(timeout(b"250m"), Some(Duration::from_millis(250)));
        assert_eq!(timeout(b"2H"), Some(Duration::from_secs(7200)));
        for none in ["", "S", "+1S", "1s", "99999999H", "99999999999n"] {
            assert_eq!(timeout(none.as_bytes()), None, "{none}");
        }
    }
}
