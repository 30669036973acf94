//! A count stays within the message, and a limit only cuts it short.
#![no_main]

use carpool_front::fields::{Counts, Inner};

libfuzzer_sys::fuzz_target!(|input: (u8, &[u8])| {
    let (most, message) = (usize::from(input.0), input.1);
    let tensor = || vec![(1, Inner::Shape), (2, Inner::Integers)];
    let schema = vec![
        (1, Inner::Message(tensor())),
        (2, Inner::Message(vec![(2, Inner::Message(tensor()))])),
        (3, Inner::Integers),
    ];
    let count = |most| {
        let mut counts = Counts::default();
        counts.add(&schema, message, most).map(|()| counts)
    };
    match (count(usize::MAX), count(most)) {
        (Ok(whole), cut) => {
            assert!(whole.fields + whole.integer_bytes <= message.len());
            assert!(whole.integers <= whole.integer_bytes);
            let cut = cut.expect("a limit finds no damage of its own");
            assert!(if whole.fields <= most { cut == whole } else { cut.fields > most });
        }
        (Err(_), cut) => assert!(cut.is_err() || cut.is_ok_and(|cut| cut.fields > most)),
    }
});
