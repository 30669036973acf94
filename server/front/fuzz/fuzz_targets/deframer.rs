//! However a stream is cut into chunks, it gives what a plain reading of the whole gives.
#![no_main]

use bytes::Bytes;
use carpool_front::framing::{Deframer, Message};
use carpool_front::status::{INTERNAL, RESOURCE_EXHAUSTED};

libfuzzer_sys::fuzz_target!(|input: (u16, [u8; 4], &[u8])| {
    let (most, sizes, wire) = (usize::from(input.0), input.1, input.2);

    let (mut expected, mut rest) = (Vec::new(), wire);
    let ending = loop {
        let Some((&[flag, ref length @ ..], after)) = rest.split_first_chunk::<5>() else {
            break Ok(rest.is_empty());
        };
        let length = u32::from_be_bytes(*length) as usize;
        if flag > 1 {
            break Err(INTERNAL);
        } else if length > most {
            break Err(RESOURCE_EXHAUSTED);
        }
        let Some((data, after)) = after.split_at_checked(length) else { break Ok(false) };
        expected.push(Message { is_compressed: flag == 1, data: Bytes::copy_from_slice(data) });
        rest = after;
    };

    let (mut deframer, mut messages) = (Deframer::default(), Vec::new());
    let mut read = || {
        let (mut rest, mut sizes) = (Bytes::copy_from_slice(wire), sizes.iter().cycle());
        while !rest.is_empty() {
            let mut chunk = rest.split_to(rest.len().min(usize::from(*sizes.next().unwrap()) + 1));
            while let Some(message) = deframer.take(&mut chunk, most).map_err(|s| s.code)? {
                messages.push(message);
            }
            assert!(chunk.is_empty() && deframer.held_bytes() <= most);
        }
        Ok(deframer.is_between_messages())
    };
    assert_eq!(read(), ending);
    assert_eq!(messages, expected);
});
