//! Tensors as JSON's nested lists of numbers.
//!
//! Reading never reports an error. What is not plainly right is left for Python, whose parser
//! decides what a request means.

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Dtype {
    Float32,
    Float64,
    /// With its size in bytes.
    Signed(usize),
    Unsigned(usize),
}

impl Dtype {
    pub fn named(name: &str) -> Option<Self> {
        let bytes =
            |bits: &str| ["8", "16", "32", "64"].iter().position(|b| *b == bits).map(|p| 1 << p);
        match name {
            "float32" => Some(Self::Float32),
            "float64" => Some(Self::Float64),
            _ => match name.strip_prefix("uint") {
                Some(bits) => bytes(bits).map(Self::Unsigned),
                None => bytes(name.strip_prefix("int")?).map(Self::Signed),
            },
        }
    }

    pub fn size(self) -> usize {
        match self {
            Self::Float32 => 4,
            Self::Float64 => 8,
            Self::Signed(size) | Self::Unsigned(size) => size,
        }
    }
}

// A whole number with more digits may not be a float64, and Python would not round it twice.
const EXACT_DIGITS: usize = 15;

/// Appends the elements of a value of exactly this shape, and returns the text after it.
pub fn read<'a>(
    text: &'a [u8],
    dtype: Dtype,
    shape: &[usize],
    out: &mut Vec<u8>,
) -> Option<&'a [u8]> {
    let Some((&length, inner)) = shape.split_first() else {
        return read_number(text, dtype, out);
    };
    let mut rest = text.strip_prefix(b"[")?;
    for index in 0..length {
        if index > 0 {
            rest = skip_spaces(rest).strip_prefix(b",")?;
        }
        rest = read(skip_spaces(rest), dtype, inner, out)?;
    }
    skip_spaces(rest).strip_prefix(b"]")
}

fn skip_spaces(text: &[u8]) -> &[u8] {
    &text[text.iter().take_while(|byte| matches!(byte, b' ' | b'\n' | b'\r' | b'\t')).count()..]
}

fn read_number<'a>(text: &'a [u8], dtype: Dtype, out: &mut Vec<u8>) -> Option<&'a [u8]> {
    let (length, is_whole) = number_length(text)?;
    let number = std::str::from_utf8(&text[..length]).ok()?;
    match dtype {
        Dtype::Float32 | Dtype::Float64 => {
            if is_whole && length > EXACT_DIGITS {
                return None;
            }
            // As a whole number, -0 is 0.
            let value = if number == "-0" { 0.0 } else { number.parse::<f64>().ok()? };
            if dtype == Dtype::Float32 {
                out.extend(Some(value as f32).filter(|x| x.is_finite())?.to_le_bytes());
            } else {
                out.extend(Some(value).filter(|x| x.is_finite())?.to_le_bytes());
            }
        }
        Dtype::Signed(size) | Dtype::Unsigned(size) => {
            let (value, values) = (number.parse::<i64>().ok()?, 1i128 << (8 * size));
            let least = if dtype == Dtype::Signed(size) { -values / 2 } else { 0 };
            if !(least..least + values).contains(&value.into()) {
                return None;
            }
            out.extend(&value.to_le_bytes()[..size]);
        }
    }
    Some(&text[length..])
}

/// By JSON's grammar, which is stricter than Rust's. It also says whether the number is whole.
fn number_length(text: &[u8]) -> Option<(usize, bool)> {
    let after_digits = |start: usize| {
        let count = text.get(start..)?.iter().take_while(|byte| byte.is_ascii_digit()).count();
        (count > 0).then_some(start + count)
    };
    let first = usize::from(text.first() == Some(&b'-'));
    let whole = after_digits(first).filter(|end| text[first] != b'0' || *end == first + 1)?;
    let mut end = whole;
    if text.get(end) == Some(&b'.') {
        end = after_digits(end + 1)?;
    }
    if matches!(text.get(end), Some(b'e' | b'E')) {
        end = after_digits(end + 1 + usize::from(matches!(text.get(end + 1), Some(b'+' | b'-'))))?;
    }
    Some((end, end == whole))
}

/// A float has the fewest digits that give it back. `data` must be as long as the shape says.
pub fn write(data: &[u8], dtype: Dtype, shape: &[usize], out: &mut Vec<u8>) {
    let Some((&length, inner)) = shape.split_first() else {
        return write_number(data, dtype, out);
    };
    out.push(b'[');
    let stride = data.len().checked_div(length).unwrap_or(0);
    for index in 0..length {
        if index > 0 {
            out.push(b',');
        }
        write(&data[index * stride..][..stride], dtype, inner, out);
    }
    out.push(b']');
}

fn write_number(data: &[u8], dtype: Dtype, out: &mut Vec<u8>) {
    let mut wide = [0; 8];
    wide[..data.len()].copy_from_slice(data);
    let (bits, spare) = (u64::from_le_bytes(wide), 64 - 8 * dtype.size());
    let (mut float, mut whole) = (ryu::Buffer::new(), itoa::Buffer::new());
    let text = match dtype {
        Dtype::Float32 => float.format(f32::from_bits(bits as u32)),
        Dtype::Float64 => float.format(f64::from_bits(bits)),
        Dtype::Signed(_) => whole.format((bits << spare) as i64 >> spare),
        Dtype::Unsigned(_) => whole.format(bits),
    };
    out.extend_from_slice(match text {
        "inf" => b"Infinity",
        "-inf" => b"-Infinity",
        text => text.as_bytes(),
    });
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parsed(text: &str, dtype: &str, shape: &[usize]) -> Option<Vec<u8>> {
        let mut out = Vec::new();
        let rest = read(text.as_bytes(), Dtype::named(dtype).unwrap(), shape, &mut out)?;
        rest.is_empty().then_some(out)
    }

    #[test]
    fn reads_nested_lists_with_any_spacing() {
        assert_eq!(parsed("[ [1,-128],\n[127 , -0]]", "int8", &[2, 2]).unwrap(), [1, 128, 127, 0]);
        assert_eq!(parsed("[-1.5E+2]", "float32", &[1]).unwrap(), (-150f32).to_le_bytes());
        assert_eq!(parsed("-0", "float64", &[]).unwrap(), [0; 8]);
    }

    #[test]
    fn leaves_all_else_to_python() {
        for text in ["[01]", "[1.]", "[.5]", "[+1]", "[1e]", "[NaN]", "[null]", "[1e39]", "[1,]"] {
            assert_eq!(parsed(text, "float32", &[1]), None, "{text}");
        }
        for text in ["[256]", "[-1]", "[1.0]", "[]", "[1,2]", "[[1]]", "[1"] {
            assert_eq!(parsed(text, "uint8", &[1]), None, "{text}");
        }
    }

    #[test]
    fn what_is_written_is_read_back() {
        let mut state = 1u64;
        for name in ["float32", "float64", "int8", "int16", "int32", "int64", "uint8", "uint32"] {
            let dtype = Dtype::named(name).unwrap();
            for _ in 0..2000 {
                state = state.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
                let (data, mut text) = (&state.to_be_bytes()[..dtype.size()], Vec::new());
                write(data, dtype, &[1, 1], &mut text);
                let text = String::from_utf8(text).unwrap();
                if !text.contains("NaN") && !text.contains("Infinity") {
                    assert_eq!(parsed(&text, name, &[1, 1]).as_deref(), Some(data), "{text}");
                }
            }
        }
    }
}
