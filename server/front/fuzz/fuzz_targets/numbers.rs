//! What is read as a tensor is JSON, with the same shape and values for another parser.
#![no_main]

use carpool_front::numbers::{Dtype, read, write};
use serde_json::Value;

fn elements(value: &Value, dtype: Dtype, shape: &[usize]) -> Vec<u8> {
    if let Some((&length, inner)) = shape.split_first() {
        let items = value.as_array().unwrap();
        assert_eq!(items.len(), length);
        return items.iter().flat_map(|item| elements(item, dtype, inner)).collect();
    }
    let float = value.as_f64().unwrap();
    let whole = || value.as_i64().unwrap();
    match dtype {
        Dtype::Float32 => (float as f32).to_le_bytes().into(),
        Dtype::Float64 => float.to_le_bytes().into(),
        Dtype::Signed(size) => {
            assert!([0, -1].contains(&(whole() >> (8 * size - 1))));
            whole().to_le_bytes()[..size].into()
        }
        Dtype::Unsigned(size) => {
            assert_eq!(i128::from(whole()) >> (8 * size), 0);
            whole().to_le_bytes()[..size].into()
        }
    }
}

/// As Python reads it, the whole number -0 has no sign.
fn without_negative_zero(text: &[u8]) -> Vec<u8> {
    let is_its_sign = |at: usize| {
        let before = at.checked_sub(1).map(|before| text[before]);
        text[at..].starts_with(b"-0")
            && !matches!(before, Some(b'e' | b'E'))
            && !matches!(text.get(at + 2), Some(b'.' | b'e' | b'E'))
    };
    (0..text.len()).map(|at| if is_its_sign(at) { b' ' } else { text[at] }).collect()
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let [kind, sizes, text @ ..] = input else { return };
    let size = 1 << (kind >> 2 & 3);
    let dtypes = [Dtype::Float32, Dtype::Float64, Dtype::Signed(size), Dtype::Unsigned(size)];
    let dtype = dtypes[usize::from(kind & 3)];
    let shape: Vec<_> = (1..=sizes & 3).map(|axis| usize::from(sizes >> (2 * axis) & 3)).collect();

    let mut data = Vec::new();
    let Some(rest) = read(text, dtype, &shape, &mut data) else { return };
    let json = without_negative_zero(&text[..text.len() - rest.len()]);
    assert_eq!(data, elements(&serde_json::from_slice(&json).unwrap(), dtype, &shape));

    let (mut written, mut again) = (Vec::new(), Vec::new());
    write(&data, dtype, &shape, &mut written);
    assert_eq!(read(&written, dtype, &shape, &mut again), Some(&b""[..]));
    assert_eq!(again, data);
});
