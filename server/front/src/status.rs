//! How a gRPC call ends.

use hyper::header::{HeaderMap, HeaderName, HeaderValue};
use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};

pub const CANCELLED: u8 = 1;
pub const INVALID_ARGUMENT: u8 = 3;
pub const DEADLINE_EXCEEDED: u8 = 4;
pub const RESOURCE_EXHAUSTED: u8 = 8;
pub const UNIMPLEMENTED: u8 = 12;
pub const INTERNAL: u8 = 13;
pub const UNAVAILABLE: u8 = 14;

// A header's value loses the spaces at its ends, so those are escaped too.
const ESCAPED: &AsciiSet = &CONTROLS.add(b'%').add(b' ');

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Status {
    pub code: u8,
    pub message: String,
    pub trailers: HeaderMap,
}

impl Status {
    pub fn new(code: u8, message: impl Into<String>) -> Self {
        Self { code, message: message.into(), trailers: HeaderMap::new() }
    }

    pub fn into_headers(self) -> HeaderMap {
        let mut headers = self.trailers;
        let code = match self.code {
            0 => HeaderValue::from_static("0"),
            code => HeaderValue::from(u16::from(code)),
        };
        headers.insert(const { HeaderName::from_static("grpc-status") }, code);
        if !self.message.is_empty() {
            let text = utf8_percent_encode(&self.message, ESCAPED).to_string();
            let value = HeaderValue::try_from(text).expect("it is printable ASCII");
            headers.insert("grpc-message", value);
        }
        headers
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_text_can_be_a_message() {
        let headers = Status::new(INTERNAL, " é\r\n100%").into_headers();
        assert_eq!(headers["grpc-status"], "13");
        assert_eq!(headers["grpc-message"], "%20%C3%A9%0D%0A100%25");
    }
}
