//! gRPC calls, over HTTP/2.

use crate::body::{Body, Rest, next_chunk};
use crate::budget::{Share, UNCOUNTED_BYTES};
use crate::framing::{self, Deframer, Encoding};
use crate::front::{Front, Kind, unanswered};
use crate::inbox::{Answer, Caller, Command, Event};
use crate::listener::{Connection, Socket};
use crate::mending::{Mended, Mender};
use crate::status::*;
use bytes::Bytes;
use hyper::body::{Frame, Incoming};
use hyper::header::{CONTENT_TYPE, HeaderMap, HeaderName, HeaderValue};
use hyper::server::conn::http2;
use hyper::service::service_fn;
use hyper::{Method, Request, Response, StatusCode};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::sync::mpsc;
use tokio::time::{timeout, timeout_at};

const TIMEOUT: HeaderName = HeaderName::from_static("grpc-timeout");
const ENCODING: HeaderName = HeaderName::from_static("grpc-encoding");
const GRPC: &str = "application/grpc";

const MOST_CALLS_PER_CONNECTION: u32 = 16 * 1024;
// A stream that is not being read holds up to its window. The connection's must outlast many.
const STREAM_WINDOW_BYTES: u32 = 1 << 20;
const CONNECTION_WINDOW_BYTES: u32 = 128 << 20;
const LARGEST_FRAME_BYTES: u32 = 1 << 20;
// HTTP/2 would read one frame at a time, and most clients' frames have 16 KiB.
const READ_BUFFER_BYTES: usize = 64 * 1024;
// A client that has vanished would otherwise hold its streams for two hours.
const PING_EVERY: Duration = Duration::from_secs(300);

/// hyper would wait for ever for a client's first bytes.
pub async fn await_preface(socket: Box<dyn Socket>) -> Option<Box<dyn Socket>> {
    let mut socket = BufReader::with_capacity(READ_BUFFER_BYTES, socket);
    socket.fill_buf().await.ok()?;
    Some(Box::new(socket))
}

pub async fn serve(connection: &Arc<Connection>, socket: Box<dyn Socket>) {
    // Boxed, because hyper moves a call's future several times, and this one is large.
    let service = service_fn(|request| Box::pin(respond(connection.clone(), request)));
    let socket = Mended(socket, Mender::new(connection.port.is_unix));
    let speaking = http2::Builder::new(TokioExecutor::new())
        .timer(TokioTimer::new())
        .auto_date_header(false)
        .max_concurrent_streams(MOST_CALLS_PER_CONNECTION)
        // Clients cancel calls by the thousand when their deadlines pass.
        .max_pending_accept_reset_streams(MOST_CALLS_PER_CONNECTION as usize)
        .max_local_error_reset_streams(None)
        .initial_stream_window_size(STREAM_WINDOW_BYTES)
        .initial_connection_window_size(CONNECTION_WINDOW_BYTES)
        .max_frame_size(LARGEST_FRAME_BYTES)
        .keep_alive_interval(PING_EVERY)
        .serve_connection(TokioIo::new(socket), service);
    connection.until_done(speaking, |speaking| speaking.graceful_shutdown()).await;
}

async fn respond(
    connection: Arc<Connection>,
    request: Request<Incoming>,
) -> Result<Response<Body>, Infallible> {
    let busy = connection.busy();
    let kind = request.headers().get(CONTENT_TYPE);
    let mut response = Response::new(Body::default());
    if request.method() != Method::POST
        || !kind.is_some_and(|kind| kind.as_bytes().starts_with(GRPC.as_bytes()))
    {
        *response.status_mut() = StatusCode::UNSUPPORTED_MEDIA_TYPE;
        return Ok(response);
    }
    match call(&connection, request).await {
        Ok(body) => *response.body_mut() = body,
        Err(status) => *response.headers_mut() = status.into_headers(),
    }
    response.body_mut().busy = Some(busy);
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(GRPC));
    Ok(response)
}

async fn call(connection: &Arc<Connection>, request: Request<Incoming>) -> Result<Body, Status> {
    let (front, (head, body)) = (connection.front(), request.into_parts());
    let (path, headers, settings) = (head.uri.path(), head.headers, &front.settings);
    if connection.is_for_probes && !settings.probes.contains(path) {
        let text = "the server has as many connections as it can take, and so answers only probes";
        return Err(front.turn_away("connections", UNAVAILABLE, text.into()));
    }
    let deadline = headers.get(TIMEOUT).and_then(|value| framing::timeout(value.as_bytes()));
    let deadline = deadline.map(|timeout| Instant::now() + timeout);
    front.check_token(path, &headers, true).await?;
    let kind = *settings
        .methods
        .get(path)
        .ok_or_else(|| Status::new(UNIMPLEMENTED, "there is no such method"))?;
    let encoding = Encoding::named(headers.get(ENCODING).map(HeaderValue::as_bytes))?;
    // Anyone may call a probe, and must not be able to take the room for others' messages.
    let is_probe = kind != Kind::Hot && settings.probes.contains(path);
    let most = settings.max_request_bytes.min(if is_probe { UNCOUNTED_BYTES } else { usize::MAX });
    let reader =
        Reader { body, encoding, most, chunk: Bytes::new(), deframer: Deframer::default() };
    if kind == Kind::Stream {
        return Ok(open_stream(connection.clone(), path.into(), deadline, headers, reader));
    }
    let answer = unary(connection, path, kind, deadline, headers, reader);
    match deadline {
        None => answer.await,
        Some(deadline) => timeout_at(deadline.into(), answer).await.map_err(|_| expired())?,
    }
}

async fn unary(
    connection: &Arc<Connection>,
    path: &str,
    kind: Kind,
    deadline: Option<Instant>,
    headers: HeaderMap,
    mut reader: Reader,
) -> Result<Body, Status> {
    let front = connection.front();
    let patience = front.settings.read_timeout;
    let (message, mut share) = timeout(patience, reader.next(front))
        .await
        .map_err(|_| {
            too_slow(if kind == Kind::Hot { DEADLINE_EXCEEDED } else { CANCELLED }, patience)
        })??
        .ok_or_else(|| Status::new(INVALID_ARGUMENT, "the call ended without a request message"))?;
    let length = message.len();
    let expected = if kind == Kind::Hot { front.replies.expected(length) } else { 0 };
    let _promise = match expected > UNCOUNTED_BYTES {
        true => Some(Box::pin(connection.account.promise(expected)).await),
        false => None,
    };
    // No queue of Python's counts the message of a cold method.
    let _held = (kind == Kind::Cold).then(|| std::mem::take(&mut share));
    let inbox = if kind == Kind::Hot { &front.hot } else { &front.cold };
    let answer = inbox.exchange(|answer| {
        let fitted =
            front.may_fit_a_template(&headers).then(|| front.templates.fit(path, &message));
        let caller = Caller { answer, deadline, headers, id: Bytes::new() };
        match fitted.flatten() {
            Some((template, holes)) => inbox.push_member(template, caller, holes, share),
            None => inbox.push(Event::Call { path: path.into(), caller, message, share }),
        }
    });
    match answer.await {
        Some(Answer::Message(reply)) => {
            if kind == Kind::Hot {
                front.replies.note(length, reply.len());
            }
            Ok(Body::new(connection.reply(reply), Rest::Trailers(Status::default().into_headers())))
        }
        Some(Answer::Status(status)) => Err(status),
        _ => Err(unanswered()),
    }
}

fn open_stream(
    connection: Arc<Connection>,
    path: String,
    deadline: Option<Instant>,
    headers: HeaderMap,
    mut reader: Reader,
) -> Body {
    let front = connection.front().clone();
    let stream = front.streams_opened.fetch_add(1, Relaxed);
    let ((commands, mut commanded), (frames, outgoing)) =
        (mpsc::unbounded_channel(), mpsc::unbounded_channel());
    front.hot.push(Event::Open { stream, path, deadline, headers, commands });
    tokio::spawn(async move {
        let (reads, mut may_read) = mpsc::unbounded_channel();
        let reading = async {
            while may_read.recv().await.is_some() {
                match reader.next_of_many(&front).await {
                    Ok(Some((message, share))) => {
                        front.hot.push(Event::Message { stream, message, share })
                    }
                    Ok(None) => front.hot.push(Event::End(stream)),
                    // Without the trailer that says that nothing ran: earlier messages may have.
                    Err(status) => return Status::new(status.code, status.message),
                }
            }
            unanswered()
        };
        let obeying = async {
            loop {
                // A send fails only once the caller has gone, which is waited for below.
                match commanded.recv().await {
                    Some(Command::Read) => drop(reads.send(())),
                    Some(Command::Write(message)) => {
                        let front = front.clone();
                        let written = move || front.hot.push(Event::Written(stream));
                        drop(frames.send(Frame::data(connection.reply_then(message, written))));
                    }
                    Some(Command::Finish(status)) => return status,
                    None => return unanswered(),
                }
            }
        };
        let status = tokio::select! {
            status = reading => status,
            status = obeying => status,
            _ = frames.closed() => Status::new(CANCELLED, ""),
            _ = tokio::time::sleep_until(deadline.unwrap_or_else(Instant::now).into()), if deadline.is_some() => expired(),
        };
        drop(frames.send(Frame::trailers(status.into_headers())));
        front.hot.push(Event::Closed(stream));
        reader.deframer = Deframer::default(); // No share counts it any longer.
        // Dropping the request's body early would reset the stream under its last messages.
        frames.closed().await;
        drop(reader);
    });
    Body::new(Bytes::new(), Rest::Stream(outgoing))
}

struct Reader {
    body: Incoming,
    encoding: Encoding,
    most: usize,
    chunk: Bytes,
    deframer: Deframer,
}

impl Reader {
    /// A stream may be silent for any time, but not inside a message, whose bytes others need.
    async fn next_of_many(&mut self, front: &Arc<Front>) -> Result<Option<(Bytes, Share)>, Status> {
        while self.chunk.is_empty() {
            let Some(chunk) = next_chunk(&mut self.body).await else { return Ok(None) };
            self.chunk = chunk.map_err(|_| gone())?;
        }
        let patience = front.settings.read_timeout;
        timeout(patience, self.next(front))
            .await
            .map_err(|_| too_slow(DEADLINE_EXCEEDED, patience))?
    }

    /// The next message, and its share of what may be arriving. `None` at the end.
    async fn next(&mut self, front: &Arc<Front>) -> Result<Option<(Bytes, Share)>, Status> {
        let (mut share, most) = (Share::default(), self.most);
        let message = loop {
            if let Some(message) = self.deframer.take(&mut self.chunk, most)? {
                break message;
            }
            hold(front, &mut share, self.deframer.held_bytes())?;
            self.chunk = match next_chunk(&mut self.body).await {
                Some(chunk) => chunk.map_err(|_| gone())?,
                None if self.deframer.is_between_messages() => return Ok(None),
                None => return Err(Status::new(INTERNAL, "the call ended inside a message")),
            };
        };
        hold(front, &mut share, message.data.len())?;
        if !message.is_compressed {
            return Ok(Some((message.data, share)));
        }
        let (front, encoding) = (front.clone(), self.encoding);
        let inflating = tokio::task::spawn_blocking(move || {
            let data =
                encoding.inflate(&message.data, most, |size| hold(&front, &mut share, size))?;
            Ok(Some((data, share)))
        });
        inflating.await.map_err(|_| unanswered())?
    }
}

fn hold(front: &Front, share: &mut Share, bytes: usize) -> Result<(), Status> {
    if share.grow_to(&front.arriving, bytes) {
        return Ok(());
    }
    let most = front.arriving.most();
    let text =
        format!("{most} bytes of requests are arriving, which is the server's max_bytes_in_flight");
    Err(front.turn_away("bytes", UNAVAILABLE, text))
}

fn too_slow(code: u8, patience: Duration) -> Status {
    let seconds = patience.as_secs_f64();
    let text =
        format!("the message did not arrive within the server's read_timeout_s of {seconds}");
    Status::new(code, text)
}

fn gone() -> Status {
    Status::new(CANCELLED, "the caller has gone")
}

fn expired() -> Status {
    Status::new(DEADLINE_EXCEEDED, "the deadline passed")
}
