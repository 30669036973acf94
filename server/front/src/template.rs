//! Finds a request's tensors without parsing it, if it is like one that Python has parsed.

use crate::numbers::{self, Dtype};
use bytes::Bytes;
use parking_lot::RwLock;
use std::any::Any;
use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

const MOST_TEMPLATES: usize = 4096;
// Each that is tried may cost a pass over the body.
const MOST_TEXT_TEMPLATES_PER_PATH: usize = 16;
const LONGEST_ID: usize = 1024;

#[derive(Clone, Debug, PartialEq)]
pub enum Piece {
    /// Part of the skeleton, which must be the same byte for byte.
    Fixed(Vec<u8>),
    Raw {
        tensor: usize,
        length: usize,
    },
    Numbers {
        tensor: usize,
        dtype: Dtype,
        shape: Vec<usize>,
    },
    /// UTF-8 of this length.
    Id(usize),
    /// The inside of a JSON string that has no escapes.
    QuotedId,
}

pub struct Template {
    /// What Python wants back with each bundle.
    pub handler: Box<dyn Any + Send + Sync>,
    /// For HTTP: how long a request may take, and the status and the JSON that it then gets.
    pub late: Option<(Duration, u16, Bytes)>,
    pub tensors: usize,
    pub pieces: Vec<Piece>,
}

#[derive(Debug, Default, PartialEq)]
pub struct Holes {
    pub tensors: Vec<Bytes>,
    pub id: Bytes,
}

impl Template {
    /// With no handler, for tests and fuzz targets.
    pub fn bare(tensors: usize, pieces: Vec<Piece>) -> Self {
        Self { handler: Box::new(()), late: None, tensors, pieces }
    }

    pub fn fit(&self, message: &Bytes) -> Option<Holes> {
        let (mut holes, mut rest) = (Holes::default(), &message[..]);
        for piece in &self.pieces {
            let mut take = |length| {
                let taken = rest.get(..length)?;
                rest = &rest[length..];
                Some(message.slice_ref(taken))
            };
            let (tensor, data) = match piece {
                Piece::Fixed(bytes) => {
                    rest = rest.strip_prefix(&bytes[..])?;
                    continue;
                }
                Piece::Id(length) => {
                    holes.id = take(*length)?;
                    continue;
                }
                Piece::QuotedId => {
                    let is_plain = |byte: &&u8| !matches!(**byte, b'"' | b'\\' | ..b' ');
                    let (id, after) =
                        rest.split_at(rest.iter().take(LONGEST_ID).take_while(is_plain).count());
                    (holes.id, rest) = (message.slice_ref(id), after);
                    continue;
                }
                Piece::Raw { tensor, length } => (*tensor, take(*length)?),
                Piece::Numbers { tensor, dtype, shape } => {
                    let elements =
                        shape.iter().fold(1, |all: usize, size| all.saturating_mul(*size));
                    let mut data = Vec::with_capacity(elements.min(rest.len()) * dtype.size());
                    rest = numbers::read(rest, *dtype, shape, &mut data)?;
                    (*tensor, data.into())
                }
            };
            holes.tensors.resize(self.tensors, Bytes::new());
            *holes.tensors.get_mut(tensor)? = data;
        }
        holes.tensors.resize(self.tensors, Bytes::new());
        (rest.is_empty() && std::str::from_utf8(&holes.id).is_ok()).then_some(holes)
    }

    /// That of every message that fits, if they have one.
    fn length(&self) -> Option<usize> {
        let lengths = self.pieces.iter().map(|piece| match piece {
            Piece::Fixed(bytes) => Some(bytes.len()),
            Piece::Raw { length, .. } | Piece::Id(length) => Some(*length),
            Piece::Numbers { .. } | Piece::QuotedId => None,
        });
        lengths.sum()
    }
}

type ByLength = HashMap<Option<usize>, Vec<Arc<Template>>>;

#[derive(Default)]
pub struct Templates(RwLock<(HashMap<String, ByLength>, usize)>);

impl Templates {
    /// Whether it was new, and there was room for it.
    pub fn learn(&self, path: &str, template: Template) -> bool {
        let (by_path, count) = &mut *self.0.write();
        if *count >= MOST_TEMPLATES {
            return false;
        }
        let length = template.length();
        let alike = by_path.entry(path.into()).or_default().entry(length).or_default();
        let is_full = length.is_none() && alike.len() >= MOST_TEXT_TEMPLATES_PER_PATH;
        if is_full || alike.iter().any(|known| known.pieces == template.pieces) {
            return false;
        }
        alike.push(Arc::new(template));
        *count += 1;
        true
    }

    pub fn forget(&self) {
        let known = std::mem::take(&mut *self.0.write());
        drop(known); // After the lock, since freeing a handler can run Python.
    }

    pub fn has_any_for(&self, path: &str) -> bool {
        self.0.read().0.contains_key(path)
    }

    /// The template that the message fits, and what is in its holes.
    pub fn fit(&self, path: &str, message: &Bytes) -> Option<(Arc<Template>, Holes)> {
        let first = |alike: &[Arc<Template>]| {
            alike.iter().find_map(|t| t.fit(message).map(|holes| (t.clone(), holes)))
        };
        let known = self.0.read();
        let by_length = known.0.get(path)?;
        if let Some(found) = by_length.get(&Some(message.len())).and_then(|alike| first(alike)) {
            return Some(found);
        }
        // Text takes long to read, and whoever waits to write holds up every other reader.
        let alike = by_length.get(&None)?.clone();
        drop(known);
        first(&alike)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn fixed(text: &str) -> Piece {
        Piece::Fixed(text.into())
    }

    #[test]
    fn only_the_holes_may_differ() {
        let raw = |tensor, length| Piece::Raw { tensor, length };
        let pieces = vec![fixed("<"), raw(1, 2), fixed("|"), Piece::Id(1), raw(0, 1), fixed(">")];
        let template = Template::bare(2, pieces);
        let message = b"<ab|ic>";
        let holes = template.fit(&Bytes::from_static(message)).unwrap();
        assert_eq!(holes, Holes { tensors: vec!["c".into(), "ab".into()], id: "i".into() });
        for place in 0..message.len() {
            let mut changed = message.to_vec();
            changed[place] = 0xFF;
            assert_eq!(template.fit(&changed.into()).is_some(), [1, 2, 5].contains(&place));
            assert_eq!(template.fit(&Bytes::from_static(&message[..place])), None);
        }
    }

    #[test]
    fn text_may_have_any_length() {
        let data = Piece::Numbers { tensor: 0, dtype: Dtype::Unsigned(1), shape: vec![2] };
        let pieces =
            vec![fixed("{\"id\":\""), Piece::QuotedId, fixed("\",\"x\":"), data, fixed("}")];
        let templates = Templates::default();
        assert!(templates.learn("/a", Template::bare(1, pieces.clone())));
        assert!(!templates.learn("/a", Template::bare(1, pieces)));
        let fit = |path, text: &'static str| templates.fit(path, &text.into()).map(|found| found.1);
        let holes = fit("/a", r#"{"id":"é-1","x":[10, 2]}"#).unwrap();
        assert_eq!((&holes.id[..], &holes.tensors[0][..]), ("é-1".as_bytes(), &[10, 2][..]));
        assert_eq!(fit("/a", r#"{"id":"a\"","x":[1,2]}"#), None);
        assert_eq!(fit("/b", r#"{"id":"a","x":[1,2]}"#), None);
    }
}
