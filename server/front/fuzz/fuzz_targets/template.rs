//! A message that is made from a template fits it, and whatever fits has no byte unaccounted for.
#![no_main]

use bytes::Bytes;
use carpool_front::numbers::{self, Dtype};
use carpool_front::template::{Holes, Piece, Template};

/// With a message that fits, and what is in its holes.
fn template_of(parts: Vec<(u8, &[u8])>) -> (Template, Vec<u8>, Holes) {
    let (mut pieces, mut message, mut holes) = (Vec::new(), Vec::new(), Holes::default());
    for (kind, data) in parts {
        let (tensor, length) = (holes.tensors.len(), data.len());
        let has_id = pieces.iter().any(|piece| matches!(piece, Piece::Id(_) | Piece::QuotedId));
        let may_be_id = !has_id && length <= 1024 && std::str::from_utf8(data).is_ok();
        let is_plain = data.iter().all(|byte| *byte >= b' ' && !b"\"\\".contains(byte));
        let piece = match kind % 5 {
            0 => Piece::Raw { tensor, length },
            1 => Piece::Numbers { tensor, dtype: Dtype::Signed(1), shape: vec![length] },
            2 if may_be_id => Piece::Id(length),
            3 if may_be_id && is_plain => Piece::QuotedId,
            _ => Piece::Fixed(data.into()),
        };
        match &piece {
            Piece::Numbers { dtype, shape, .. } => {
                numbers::write(data, *dtype, shape, &mut message)
            }
            _ => message.extend(data),
        }
        match piece {
            Piece::Raw { .. } | Piece::Numbers { .. } => holes.tensors.push(data.to_vec().into()),
            Piece::Id(_) | Piece::QuotedId => holes.id = data.to_vec().into(),
            Piece::Fixed(_) => {}
        }
        let is_quoted = piece == Piece::QuotedId;
        pieces.push(piece);
        if is_quoted {
            pieces.push(Piece::Fixed(b"\"".into()));
            message.push(b'"');
        }
    }
    (Template::bare(holes.tensors.len(), pieces), message, holes)
}

fn check_fit(template: &Template, mut rest: &[u8], holes: &Holes) {
    std::str::from_utf8(&holes.id).unwrap();
    for piece in &template.pieces {
        let expected = match piece {
            Piece::Fixed(bytes) => &bytes[..],
            Piece::Raw { tensor, length } => {
                assert_eq!(holes.tensors[*tensor].len(), *length);
                &holes.tensors[*tensor]
            }
            Piece::Id(length) => {
                assert_eq!(holes.id.len(), *length);
                &holes.id
            }
            Piece::QuotedId => {
                let quoted = [b"\"", &holes.id[..], b"\""].concat();
                assert_eq!(serde_json::from_slice::<String>(&quoted).unwrap(), holes.id);
                &holes.id
            }
            Piece::Numbers { tensor, dtype, shape } => {
                let mut data = Vec::new();
                rest = numbers::read(rest, *dtype, shape, &mut data).unwrap();
                assert_eq!(data, holes.tensors[*tensor]);
                continue;
            }
        };
        rest = rest.strip_prefix(expected).unwrap();
    }
    assert!(rest.is_empty());
}

libfuzzer_sys::fuzz_target!(|input: (u16, u8, &[u8], Vec<(u8, &[u8])>)| {
    let (place, removed, inserted, parts) = input;
    let (template, mut message, holes) = template_of(parts);
    assert_eq!(template.fit(&Bytes::copy_from_slice(&message)), Some(holes));

    let start = usize::from(place) % (message.len() + 1);
    let end = message.len().min(start + usize::from(removed));
    message.splice(start..end, inserted.iter().copied());
    if let Some(holes) = template.fit(&Bytes::copy_from_slice(&message)) {
        check_fit(&template, &message, &holes);
    }
});
