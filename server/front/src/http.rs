//! HTTP/1 requests. One that fits a template joins a bundle. Any other is passed on, as it came,
//! to Python's own HTTP server, so every route, limit and error is written once, there.

use crate::body::{Body, Rest, next_chunk};
use crate::budget::Share;
use crate::front::{Front, Phase};
use crate::inbox::{Answer, Caller, Event};
use crate::listener::{Connection, Socket};
use crate::template::{Holes, Template};
use bytes::Bytes;
use flate2::Compression;
use flate2::write::{GzEncoder, ZlibEncoder};
use hyper::body::{Body as _, Incoming};
use hyper::client::conn::http1::SendRequest;
use hyper::header::*;
use hyper::http::request::Parts;
use hyper::service::service_fn;
use hyper::{Method, Request, Response, StatusCode, Version};
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use std::io::{ErrorKind, Write};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};
use tokio::io::AsyncWriteExt;
use tokio::net::UnixStream;
use tokio::task::spawn_blocking;
use tokio::time::timeout_at;

/// Tells Python that the caller has a verified certificate. No caller can send it.
pub const CERTIFIED: &str = "x-carpool-certified";
/// In Python's answer, it allows compression. It is not sent on.
const MAY_COMPRESS: &str = "x-carpool-may-compress";
const REQUEST_ID: HeaderName = HeaderName::from_static("x-request-id");

// A body that is larger or slower than this is passed on as it arrives.
const LARGEST_FITTED_BYTES: u64 = 16 << 20;
const LONGEST_WAIT_FOR_A_BODY: Duration = Duration::from_millis(250);
// Work on more than this would hold up the thread's other connections.
const INLINE_BYTES: usize = 64 * 1024;
const COMPRESS_FROM_BYTES: usize = 1024;
const MOST_IDLE_BACKENDS: usize = 32;

const NOT_FOR_GRPC: &[u8] =
    b"HTTP/1.1 400 Bad Request\r\nConnection: close\r\n\r\ngRPC has another port\n";

type Failure = Box<dyn std::error::Error + Send + Sync>;

pub async fn serve(connection: &Arc<Connection>, mut socket: Box<dyn Socket>) {
    let service = service_fn(|request| respond(connection.clone(), request));
    let speaking = hyper::server::conn::http1::Builder::new()
        .header_read_timeout(None)
        .title_case_headers(true)
        .serve_connection(TokioIo::new(&mut socket), service);
    let ended = connection.until_done(speaking, |speaking| speaking.graceful_shutdown()).await;
    if matches!(ended, Some(Err(error)) if error.is_parse_version_h2()) {
        let _ = socket.write_all(NOT_FOR_GRPC).await; // The connection ends either way.
    }
}

async fn respond(
    connection: Arc<Connection>,
    request: Request<Incoming>,
) -> Result<Response<Body>, Failure> {
    let (busy, front) = (connection.busy(), connection.front());
    let request_id = request.headers().get(REQUEST_ID).cloned();
    let mut response = if connection.is_for_probes
        && !front.settings.probes.contains(request.uri().path())
    {
        front.cold.push(Event::TurnedAway("connections"));
        unavailable("the server has as many connections as it can take, and so answers only probes")
    } else {
        let mut phase = front.phase.subscribe();
        tokio::select! {
            biased;
            response = answer(&connection, request) => response.or_else(explain)?,
            _ = phase.wait_for(|phase| *phase == Phase::Abandoning) => unavailable("the server is shutting down"),
        }
    };
    if connection.is_for_probes || *front.phase.borrow() != Phase::Serving {
        response.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
    }
    if let Some(id) = request_id {
        response.headers_mut().insert(REQUEST_ID, id);
    }
    response.body_mut().busy = Some(busy);
    Ok(response)
}

async fn answer(
    connection: &Arc<Connection>,
    request: Request<Incoming>,
) -> Result<Response<Body>, Failure> {
    let (front, (mut head, mut body)) = (connection.front(), request.into_parts());
    let is_certified = connection.has_certificate.load(Relaxed);
    let (mut start, mut share) = (Bytes::new(), Share::default());
    if (is_certified || !connection.port.demands_certificate) && may_fit(front, &head, &body).await
    {
        let is_whole;
        (start, is_whole) = read_briefly(front, &mut body, &mut share).await?;
        if let Some((template, holes)) =
            if is_whole { fit(front, head.uri.path(), &start).await } else { None }
        {
            drop(start);
            return in_a_bundle(connection, template, head.headers, holes, share).await;
        }
    }
    for name in [CONNECTION, EXPECT, UPGRADE, HeaderName::from_static(CERTIFIED)] {
        head.headers.remove(name);
    }
    if is_certified {
        head.headers.insert(CERTIFIED, HeaderValue::from_static("true"));
    }
    head.headers.entry(HOST).or_insert(HeaderValue::from_static("localhost"));
    head.version = Version::HTTP_11;
    let request = Request::from_parts(head, Body::new(start, Rest::Relayed(body)));
    let mut response = pass_on(front, request).await?;
    response.headers_mut().remove(CONNECTION);
    Ok(response.map(|body| Body::new(Bytes::new(), Rest::Relayed(body))))
}

async fn may_fit(front: &Front, head: &Parts, body: &Incoming) -> bool {
    let most = LARGEST_FITTED_BYTES.min(front.settings.max_request_bytes as u64);
    head.method == Method::POST
        && head.uri.query().is_none()
        && body.size_hint().exact().is_some_and(|length| length <= most)
        && front.may_fit_a_template(&head.headers)
        && front.templates.has_any_for(head.uri.path())
        && !front.settings.methods.contains_key(head.uri.path()) // Those templates are gRPC's.
        && front.check_token(head.uri.path(), &head.headers, false).await.is_ok()
}

/// What arrives at once of a body whose length is known, and whether that is all of it.
async fn read_briefly(
    front: &Front,
    body: &mut Incoming,
    share: &mut Share,
) -> Result<(Bytes, bool), Failure> {
    let mut chunks = Vec::new();
    let reading = async {
        let mut length = 0;
        while !body.is_end_stream() && share.grow_to(&front.arriving, length) {
            let Some(chunk) = next_chunk(body).await.transpose()? else { break };
            length += chunk.len();
            chunks.push(chunk);
        }
        Ok::<_, hyper::Error>(())
    };
    tokio::time::timeout(LONGEST_WAIT_FOR_A_BODY, reading).await.unwrap_or(Ok(()))?;
    let start = if chunks.len() == 1 { chunks.remove(0) } else { chunks.concat().into() };
    Ok((start, body.is_end_stream()))
}

async fn fit(front: &Arc<Front>, path: &str, body: &Bytes) -> Option<(Arc<Template>, Holes)> {
    if body.len() <= INLINE_BYTES {
        return front.templates.fit(path, body);
    }
    let (front, path, body) = (front.clone(), path.to_owned(), body.clone());
    spawn_blocking(move || front.templates.fit(&path, &body)).await.ok()?
}

async fn in_a_bundle(
    connection: &Arc<Connection>,
    template: Arc<Template>,
    headers: HeaderMap,
    holes: Holes,
    share: Share,
) -> Result<Response<Body>, Failure> {
    let (inbox, accepted) = (&connection.front().hot, headers.get(ACCEPT_ENCODING).cloned());
    let late = template.late.clone();
    let deadline = late.as_ref().map(|(allowed, ..)| Instant::now() + *allowed);
    let answer = inbox.exchange(|answer| {
        let caller = Caller { answer, deadline, headers, id: Bytes::new() };
        inbox.push_member(template, caller, holes, share);
    });
    let answer = match late.zip(deadline) {
        None => answer.await,
        Some(((_, status, body), deadline)) => match timeout_at(deadline.into(), answer).await {
            Ok(answer) => answer,
            Err(_) => return Ok(json(StatusCode::from_u16(status)?, body)),
        },
    };
    let Some(Answer::Http { status, mut headers, mut body }) = answer else {
        return Err("Python gave no answer".into());
    };
    let may_compress = headers.remove(MAY_COMPRESS).is_some() && body.len() >= COMPRESS_FROM_BYTES;
    let accepted = accepted.filter(|_| may_compress);
    let accepted = accepted.as_ref().and_then(|value| value.to_str().ok()).unwrap_or_default();
    if let Some(encoding) = ["gzip", "deflate"].into_iter().find(|name| accepted.contains(name)) {
        headers.insert(CONTENT_ENCODING, HeaderValue::from_static(encoding));
        body = match body.len() <= INLINE_BYTES {
            true => compressed(&body, encoding)?,
            false => spawn_blocking(move || compressed(&body, encoding)).await??,
        };
    }
    let mut response = Response::new(Body::new(connection.reply(body), Rest::Nothing));
    (*response.status_mut(), *response.headers_mut()) = (StatusCode::from_u16(status)?, headers);
    Ok(response)
}

fn compressed(data: &[u8], encoding: &str) -> std::io::Result<Vec<u8>> {
    if encoding == "gzip" {
        let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
        encoder.write_all(data).and_then(|()| encoder.finish())
    } else {
        let mut encoder = ZlibEncoder::new(Vec::new(), Compression::fast());
        encoder.write_all(data).and_then(|()| encoder.finish())
    }
}

/// Connections to Python's HTTP server that have no request. They have no address, so nobody can
/// reach that server past the checks here.
#[derive(Default)]
pub struct Backends(Mutex<Vec<SendRequest<Body>>>);

async fn pass_on(
    front: &Arc<Front>,
    request: Request<Body>,
) -> Result<Response<Incoming>, Failure> {
    let idle = std::iter::from_fn(|| front.backends.0.lock().pop()).find(SendRequest::is_ready);
    let mut backend = match idle {
        Some(backend) => backend,
        None => {
            let (ours, theirs) = UnixStream::pair()?;
            front.cold.push(Event::Connection(theirs.into_std()?.into()));
            let (backend, speaking) =
                hyper::client::conn::http1::handshake(TokioIo::new(ours)).await?;
            tokio::spawn(speaking);
            backend
        }
    };
    let (response, front) = (backend.send_request(request).await?, front.clone());
    tokio::spawn(async move {
        if backend.ready().await.is_ok() {
            let mut idle = front.backends.0.lock();
            if idle.len() < MOST_IDLE_BACKENDS {
                idle.push(backend);
            }
        }
    });
    Ok(response)
}

/// A caller that has gone gets nothing.
fn explain(failure: Failure) -> Result<Response<Body>, Failure> {
    let causes = std::iter::successors(failure.source(), |cause| cause.source());
    match causes.filter_map(|cause| cause.downcast_ref()).map(std::io::Error::kind).last() {
        Some(ErrorKind::UnexpectedEof) => Err(failure),
        Some(ErrorKind::InvalidInput | ErrorKind::InvalidData) => {
            let body = r#"{"error":"the body is not framed as its headers say"}"#;
            Ok(json(StatusCode::BAD_REQUEST, body.into()))
        }
        _ => Ok(unavailable("the server could not take the request in")),
    }
}

fn unavailable(why: &str) -> Response<Body> {
    json(StatusCode::SERVICE_UNAVAILABLE, format!("{{\"error\":\"{why}\"}}").into())
}

fn json(status: StatusCode, body: Bytes) -> Response<Body> {
    let mut response = Response::new(Body::new(body, Rest::Nothing));
    *response.status_mut() = status;
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
    response
}
