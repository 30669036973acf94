//! Changes a few of the bytes that gRPC clients send, in place, where `h2` would fail their calls.
//!
//! - Over a Unix socket, gRPC's C core gives the socket's path as the `:authority`, with `%2F` in
//!   it. `h2` resets such a stream. Nothing here reads the authority, so it is made a plain name.
//! - To close, `h2` sends GOAWAY and a ping, and takes no stream after the ping's answer. The C core
//!   may send that answer ahead of streams that it has begun, and a window update for one of those
//!   makes `h2` end the connection with all its calls. So it is kept from knowing the answer, and
//!   the connection ends when the client closes it or it is idle.

use std::io::{IoSlice, Result};
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

const PREFACE_BYTES: usize = 24;
const HEAD_BYTES: usize = 9;
const HEADERS: u8 = 1;
const PING: u8 = 6;
const ACK: u8 = 1;
// The pings with which `h2` checks that a client is alive begin with another.
const FIRST_BYTE_OF_THE_LAST_PING: u8 = 0x0B;
// The C core spells it out, with a length before it, and gives its value no Huffman code.
const AUTHORITY: &[u8] = b"\x0a:authority";

#[derive(Clone, Copy)]
enum Authority {
    /// So many bytes of its name have been seen.
    Name(usize),
    /// So many bytes of its value are left.
    Value(u8),
}

/// Follows the frames of one connection, in chunks that are cut anywhere.
pub struct Mender {
    is_unix: bool,
    head: [u8; HEAD_BYTES],
    head_filled: usize,
    payload_left: usize,
    authority: Authority,
}

impl Mender {
    pub fn new(is_unix: bool) -> Self {
        let (head, authority) = ([0; HEAD_BYTES], Authority::Name(0));
        Self { is_unix, head, head_filled: 0, payload_left: PREFACE_BYTES, authority }
    }

    pub fn mend(&mut self, mut chunk: &mut [u8]) {
        while !chunk.is_empty() {
            let wanted = match self.payload_left {
                0 => HEAD_BYTES - self.head_filled,
                left => left,
            };
            let (piece, rest) = chunk.split_at_mut(wanted.min(chunk.len()));
            match self.payload_left {
                0 => self.read_head(piece),
                _ => self.mend_payload(piece),
            }
            chunk = rest;
        }
    }

    fn read_head(&mut self, piece: &[u8]) {
        self.head[self.head_filled..][..piece.len()].copy_from_slice(piece);
        self.head_filled = (self.head_filled + piece.len()) % HEAD_BYTES;
        if self.head_filled == 0 {
            let [high, middle, low, ..] = self.head;
            self.payload_left = u32::from_be_bytes([0, high, middle, low]) as usize;
            self.authority = Authority::Name(0);
        }
    }

    fn mend_payload(&mut self, piece: &mut [u8]) {
        match (self.head, self.payload_left, piece[0]) {
            ([0, 0, 8, PING, ACK, ..], 8, FIRST_BYTE_OF_THE_LAST_PING) => piece[0] = 0,
            ([_, _, _, HEADERS, ..], ..) if self.is_unix => {
                piece.iter_mut().for_each(|b| self.mend_header(b))
            }
            _ => {}
        }
        self.payload_left -= piece.len();
    }

    fn mend_header(&mut self, byte: &mut u8) {
        self.authority = match self.authority {
            Authority::Name(seen) if AUTHORITY.get(seen) == Some(byte) => Authority::Name(seen + 1),
            Authority::Name(seen) if seen == AUTHORITY.len() && *byte <= 0x7F => {
                // After 0x7F the length has another byte. A socket's path needs no more than that.
                Authority::Value(if *byte == 0x7F { u8::MAX } else { *byte })
            }
            Authority::Value(u8::MAX) => Authority::Value(0x7F + (*byte).min(0x7F)),
            Authority::Value(left @ 1..) => {
                *byte = b'a';
                Authority::Value(left - 1)
            }
            _ => Authority::Name(usize::from(*byte == AUTHORITY[0])),
        }
    }
}

pub struct Mended<S>(pub S, pub Mender);

impl<S: AsyncRead + Unpin> AsyncRead for Mended<S> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context,
        into: &mut ReadBuf,
    ) -> Poll<Result<()>> {
        let before = into.filled().len();
        ready!(Pin::new(&mut self.0).poll_read(cx, into))?;
        self.1.mend(&mut into.filled_mut()[before..]);
        Poll::Ready(Ok(()))
    }
}

impl<S: AsyncWrite + Unpin> AsyncWrite for Mended<S> {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context, data: &[u8]) -> Poll<Result<usize>> {
        Pin::new(&mut self.0).poll_write(cx, data)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context,
        data: &[IoSlice],
    ) -> Poll<Result<usize>> {
        Pin::new(&mut self.0).poll_write_vectored(cx, data)
    }

    fn is_write_vectored(&self) -> bool {
        self.0.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<Result<()>> {
        Pin::new(&mut self.0).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<Result<()>> {
        Pin::new(&mut self.0).poll_shutdown(cx)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn frame(kind: u8, flags: u8, payload: &[u8]) -> Vec<u8> {
        [&[0, 0, payload.len() as u8, kind, flags, 0, 0, 0, 1], payload].concat()
    }

    #[test]
    fn nothing_else_changes_wherever_the_chunks_are_cut() {
        let wire = |authority: &[u8], long: u8, pong: &[u8]| {
            let short = [b"\x40\x0a:authority\x05", authority, b"\x83%"].concat();
            let long = [b"\x40\x0a:authority\x7f\x01", &[long; 128][..], b"%"].concat();
            let data = frame(0, 0, b"\x0a:authority\x01%\0\0\x08\x06\x01\0\0\0\0\x0b");
            let pings = [frame(PING, 0, b"\x0b1234567"), frame(PING, ACK, b"\x3b\x0b234567")];
            let headers = [frame(HEADERS, 4, &short), frame(HEADERS, 4, &long)].concat();
            [vec![6; 24], frame(4, 0, b""), headers, data, pings.concat(), frame(PING, ACK, pong)]
                .concat()
        };
        for size in 1..300 {
            let (mut bytes, mut mender) = (wire(b"a%2Fb", b'%', b"\x0b1234567"), Mender::new(true));
            bytes.chunks_mut(size).for_each(|chunk| mender.mend(chunk));
            assert_eq!(bytes, wire(b"aaaaa", b'a', b"\x001234567"));
        }
    }
}
