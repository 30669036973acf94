//! However a connection is cut into chunks, only an authority or a ping's answer is changed.
#![no_main]

use carpool_front::mending::Mender;

const HEADERS: u8 = 1;
const PING: u8 = 6;

libfuzzer_sys::fuzz_target!(|input: (bool, u8, Vec<(u8, u8, bool, Vec<u8>)>)| {
    let (is_unix, size, frames) = input;
    let (mut wire, mut may_change) = (vec![0x0B; 24], vec![false; 24]);
    for (kind, flags, has_authority, rest) in frames {
        let (kind, name) = (kind % 10, if has_authority { &b"\x0a:authority"[..] } else { b"" });
        let payload = [name, &rest].concat();
        wire.extend(&(payload.len() as u32).to_be_bytes()[1..]);
        wire.extend([kind, flags, 0, 0, 0, 1]);
        may_change.resize(wire.len(), false);
        wire.extend(payload);
        may_change.resize(wire.len(), (kind, flags) == (PING, 1) || (kind == HEADERS && is_unix));
    }
    let mended = |size| {
        let (mut bytes, mut mender) = (wire.clone(), Mender::new(is_unix));
        bytes.chunks_mut(size).for_each(|chunk| mender.mend(chunk));
        bytes
    };
    let whole = mended(wire.len());
    assert_eq!(mended(usize::from(size) + 1), whole);
    assert!((0..wire.len()).all(|at| may_change[at] || whole[at] == wire[at]));
});
