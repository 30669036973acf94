//! Walks protobuf's wire format, to count a message's parts before anything is made of them.
//!
//! `protocols/common/wire.py` has the same in Python, and says what the counts are for.

use std::ops::Range;

const LENGTH_DELIMITED: u64 = 2;

#[derive(Debug, PartialEq)]
pub struct Damaged;

/// A field that holds more than one thing.
pub enum Inner {
    Integers,
    /// Integers, each of which may become an object.
    Shape,
    Message(Schema),
}

/// By their numbers.
pub type Schema = Vec<(u64, Inner)>;

pub struct Field {
    pub number: u64,
    pub kind: u64,
    pub value: Range<usize>,
}

fn varint(data: &[u8], start: usize) -> Result<(u64, usize), Damaged> {
    let mut value = 0u64;
    for (index, byte) in data.get(start..).ok_or(Damaged)?.iter().take(10).enumerate() {
        value = value.saturating_add(u64::from(byte & 0x7F).saturating_mul(1 << (7 * index)));
        if byte & 0x80 == 0 {
            return Ok((value, start + index + 1));
        }
    }
    Err(Damaged)
}

/// The field at `position`. The next begins at the end of its value. A group's mark is empty.
pub fn field(data: &[u8], position: usize) -> Result<Field, Damaged> {
    let (tag, start) = varint(data, position)?;
    let value = match tag & 7 {
        0 => start..varint(data, start)?.1,
        LENGTH_DELIMITED => {
            let (length, start) = varint(data, start)?;
            start..start.saturating_add(length.try_into().map_err(|_| Damaged)?)
        }
        1 => start..start + 8,
        5 => start..start + 4,
        3 | 4 => start..start,
        _ => return Err(Damaged),
    };
    if value.end > data.len() {
        return Err(Damaged);
    }
    Ok(Field { number: tag >> 3, kind: tag & 7, value })
}

#[derive(Debug, Default, PartialEq)]
pub struct Counts {
    pub fields: usize,
    pub integer_bytes: usize,
    pub integers: usize,
}

impl Counts {
    /// It stops once there are more than `most_fields`. Only the schema's depth is followed.
    pub fn add(&mut self, schema: &Schema, data: &[u8], most_fields: usize) -> Result<(), Damaged> {
        let mut position = 0;
        while position < data.len() && self.fields <= most_fields {
            let Field { number, kind, value } = field(data, position)?;
            (position, self.fields) = (value.end, self.fields + 1);
            let inner = schema.iter().find(|each| each.0 == number && kind == LENGTH_DELIMITED);
            match inner.map(|each| &each.1) {
                None => {}
                Some(Inner::Shape) => self.fields += value.len(),
                Some(Inner::Integers) => {
                    self.integer_bytes += value.len();
                    self.integers += data[value].iter().filter(|byte| **byte < 0x80).count();
                }
                Some(Inner::Message(schema)) => self.add(schema, &data[value], most_fields)?,
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn counted(data: &[u8], most_fields: usize) -> Result<[usize; 3], Damaged> {
        let schema = vec![(1, Inner::Message(vec![(2, Inner::Shape), (3, Inner::Integers)]))];
        let mut counts = Counts::default();
        counts.add(&schema, data, most_fields)?;
        Ok([counts.fields, counts.integer_bytes, counts.integers])
    }

    #[test]
    fn parts_are_counted_up_to_the_most() {
        let message = b"\x0a\x09\x12\x02\x01\x02\x1a\x03\x80\x01\x05\x10\x01";
        assert_eq!(counted(message, 9), Ok([6, 3, 2]));
        assert_eq!(counted(message, 1), Ok([4, 0, 0]));
        assert_eq!(counted(&message[..5], 9), Err(Damaged));
        assert_eq!(counted(b"\x0a\xff\xff\xff\xff\xff\xff\xff\xff\xff\x7f", 9), Err(Damaged));
    }
}
