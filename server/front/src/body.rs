//! The one type of HTTP body that this crate sends.

use crate::listener::Busy;
use bytes::Bytes;
use hyper::HeaderMap;
use hyper::body::{Frame, Incoming, SizeHint};
use std::pin::Pin;
use std::task::{Context, Poll};
use tokio::sync::mpsc;

#[derive(Default)]
pub enum Rest {
    #[default]
    Nothing,
    Trailers(HeaderMap),
    Stream(mpsc::UnboundedReceiver<Frame<Bytes>>),
    Relayed(Incoming),
}

#[derive(Default)]
pub struct Body {
    pub first: Option<Bytes>,
    pub rest: Rest,
    /// Keeps its connection from counting as idle.
    pub busy: Option<Busy>,
}

impl Body {
    pub fn new(first: Bytes, rest: Rest) -> Self {
        Self { first: Some(first).filter(|bytes| !bytes.is_empty()), rest, busy: None }
    }
}

impl hyper::body::Body for Body {
    type Data = Bytes;
    type Error = hyper::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context,
    ) -> Poll<Option<Result<Frame<Bytes>, hyper::Error>>> {
        if let Some(first) = self.first.take() {
            return Poll::Ready(Some(Ok(Frame::data(first))));
        }
        match &mut self.rest {
            Rest::Nothing => Poll::Ready(None),
            Rest::Trailers(trailers) => {
                let frame = Frame::trailers(std::mem::take(trailers));
                self.rest = Rest::Nothing;
                Poll::Ready(Some(Ok(frame)))
            }
            Rest::Stream(frames) => frames.poll_recv(context).map(|frame| frame.map(Ok)),
            Rest::Relayed(body) => Pin::new(body).poll_frame(context),
        }
    }

    fn is_end_stream(&self) -> bool {
        self.first.is_none()
            && match &self.rest {
                Rest::Nothing => true,
                Rest::Relayed(body) => body.is_end_stream(),
                Rest::Trailers(_) | Rest::Stream(_) => false,
            }
    }

    fn size_hint(&self) -> SizeHint {
        let first = self.first.as_ref().map_or(0, |bytes| bytes.len() as u64);
        let rest = match &self.rest {
            Rest::Nothing => Some(0),
            Rest::Relayed(body) => body.size_hint().exact(),
            Rest::Trailers(_) | Rest::Stream(_) => None,
        };
        rest.map(|rest| SizeHint::with_exact(first + rest)).unwrap_or_default()
    }
}

/// The next chunk of data, or `None` at the end.
pub async fn next_chunk(body: &mut Incoming) -> Option<Result<Bytes, hyper::Error>> {
    let frame =
        std::future::poll_fn(|cx| hyper::body::Body::poll_frame(Pin::new(body), cx)).await?;
    Some(frame.map(|frame| frame.into_data().unwrap_or_default()))
}
