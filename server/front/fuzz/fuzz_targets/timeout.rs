//! A `grpc-timeout` means what gRPC's grammar says, or nothing.
#![no_main]

use carpool_front::framing::timeout;

const SECOND: u128 = 1_000_000_000;

fn nanoseconds(header: &[u8]) -> Option<u128> {
    let (unit, digits) = header.split_last().filter(|(_, digits)| !digits.is_empty())?;
    let units = [1, 1000, 1_000_000, SECOND, 60 * SECOND, 3600 * SECOND];
    let unit = units[b"numSMH".iter().position(|each| each == unit)?];
    let append = |count: u128, digit: &u8| {
        count.checked_mul(10)?.checked_add(char::from(*digit).to_digit(10)?.into())
    };
    digits.iter().try_fold(0, append)?.checked_mul(unit)
}

libfuzzer_sys::fuzz_target!(|header: &[u8]| {
    match (timeout(header), nanoseconds(header)) {
        (Some(found), expected) => assert_eq!(Some(found.as_nanos()), expected),
        // The grammar allows eight digits.
        (None, Some(expected)) => assert!(header.len() > 9 || expected >= SECOND * SECOND),
        (None, None) => {}
    }
});
