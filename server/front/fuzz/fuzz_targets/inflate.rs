//! Nothing inflates past the limit or unaccounted for, and what was compressed comes back.
#![no_main]

use carpool_front::framing::Encoding;
use carpool_front::status::{INTERNAL, RESOURCE_EXHAUSTED};
use flate2::Compression;
use flate2::read::{GzEncoder, ZlibEncoder};
use std::io::Read;

fn inflate(encoding: Encoding, data: &[u8], most: usize) -> Option<Vec<u8>> {
    let mut held = 0;
    let hold = |size| {
        held = size;
        Ok(())
    };
    match encoding.inflate(data, most, hold) {
        Ok(inflated) => {
            assert!(inflated.len() <= most && inflated.len() == held);
            Some(inflated.into())
        }
        Err(status) => {
            assert!([INTERNAL, RESOURCE_EXHAUSTED].contains(&status.code));
            None
        }
    }
}

libfuzzer_sys::fuzz_target!(|input: (bool, u16, u16, u8, &[u8])| {
    let (is_gzip, most, place, damage, data) = input;
    let (most, mut packed) = (usize::from(most), Vec::new());
    let encoding = if is_gzip {
        GzEncoder::new(data, Compression::fast()).read_to_end(&mut packed).unwrap();
        Encoding::Gzip
    } else {
        ZlibEncoder::new(data, Compression::fast()).read_to_end(&mut packed).unwrap();
        Encoding::Deflate
    };
    inflate(encoding, data, most);
    assert_eq!(inflate(encoding, &packed, most).as_deref(), (data.len() <= most).then_some(data));

    let place = usize::from(place) % packed.len();
    assert_eq!(
        inflate(encoding, &packed[..place], usize::MAX),
        None,
        "a part passed for the whole"
    );
    packed[place] ^= damage;
    inflate(encoding, &packed, most);
});
