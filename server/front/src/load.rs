//! Makes the load of `carpool bench`: unary gRPC calls, from callers who wait or at set times.
//!
//! It does what `cli/bench/generator.py` does, and shares nothing with the server but framing.

use crate::fields;
use crate::framing::Deframer;
use crate::listener::Socket;
use crate::status::{CANCELLED, DEADLINE_EXCEEDED, INTERNAL, Status, UNAVAILABLE};
use bytes::Bytes;
use h2::client::SendRequest;
use hyper::{HeaderMap, Method, Request, Uri};
use parking_lot::Mutex;
use percent_encoding::percent_decode;
use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};
use tokio::net::{TcpStream, UnixStream};
use tokio::sync::{Semaphore, mpsc};
use tokio::task::JoinSet;

const WINDOW_BYTES: u32 = 1 << 30;
const LARGEST_FRAME_BYTES: u32 = 1 << 20;

pub struct Calls {
    /// They take turns, as do the messages.
    pub servers: Vec<Server>,
    pub uri: Uri,
    pub headers: HeaderMap,
    /// With their prefixes.
    pub messages: Vec<Bytes>,
    pub timeout: Duration,
    /// The numbers of the fields that lead to the size of a reply's batch, a `fixed32`.
    pub batch_size_at: Vec<u64>,
    pub most_in_flight: usize,
    pub sent: AtomicUsize,
}

/// It has callers or arrivals.
pub struct Step {
    pub callers: usize,
    pub max_requests: usize,
    /// In seconds from the start, and rising.
    pub arrivals: Vec<f64>,
    /// After this many, nothing more is sent.
    pub seconds: f64,
}

#[derive(Default)]
pub struct Tally {
    pub latencies: Vec<f64>,
    pub runs: f64,
    pub errors: HashMap<u8, usize>,
    pub first_error: Option<(u8, String)>,
    pub unsent: usize,
}

pub struct Server {
    /// `IP:PORT` or `unix:PATH`.
    address: String,
    /// With how many have been made.
    connection: tokio::sync::Mutex<(usize, Option<SendRequest<Bytes>>)>,
}

impl Server {
    pub fn at(address: String) -> Self {
        Self { address, connection: Default::default() }
    }

    /// Connects if there is no connection, or if it is the one with the number `spent`.
    async fn connection(&self, spent: usize) -> Result<(usize, SendRequest<Bytes>), Status> {
        let (number, sender) = &mut *self.connection.lock().await;
        let sender = match sender {
            Some(sender) if *number != spent => sender,
            _ => {
                let made = self.connect().await;
                let made = made.map_err(|error| Status::new(UNAVAILABLE, error.to_string()))?;
                *number += 1;
                sender.insert(made)
            }
        };
        Ok((*number, sender.clone()))
    }

    async fn connect(&self) -> Result<SendRequest<Bytes>, Box<dyn std::error::Error>> {
        let socket: Box<dyn Socket> = match self.address.strip_prefix("unix:") {
            Some(path) => Box::new(UnixStream::connect(path).await?),
            None => {
                let socket = TcpStream::connect(&self.address).await?;
                socket.set_nodelay(true)?;
                Box::new(socket)
            }
        };
        let (sender, speaking) = h2::client::Builder::new()
            .initial_window_size(WINDOW_BYTES)
            .initial_connection_window_size(WINDOW_BYTES)
            .max_frame_size(LARGEST_FRAME_BYTES)
            // Thousands of calls may pass their deadlines together, and still be answered.
            .max_concurrent_reset_streams(usize::MAX)
            .max_local_error_reset_streams(None)
            .handshake(socket)
            .await?;
        tokio::spawn(speaking);
        Ok(sender)
    }
}

impl Calls {
    /// Stops sending when the step's time or count is up, and waits for what is in flight.
    pub async fn apply(self: &Arc<Self>, step: Step) -> Tally {
        let (tally, started) = (Arc::new(Mutex::new(Tally::default())), Instant::now());
        let ends = started + Duration::from_secs_f64(step.seconds);
        let (mut callers, tickets) = (JoinSet::new(), Arc::new(AtomicUsize::new(0)));
        for _ in 0..step.callers {
            let (calls, tally, tickets) = (self.clone(), tally.clone(), tickets.clone());
            callers.spawn(async move {
                while tickets.fetch_add(1, Relaxed) < step.max_requests {
                    calls.count_one(Instant::now(), &tally).await;
                    if Instant::now() >= ends {
                        return;
                    }
                    tokio::task::coop::consume_budget().await; // A call may fail without waiting.
                }
            });
        }
        let (room, mut unsent) =
            (Arc::new(Semaphore::new(self.most_in_flight)), step.arrivals.len());
        let mut schedule = paced(started, step.arrivals);
        while let Some(due) = schedule.recv().await {
            let place = room.clone().acquire_owned().await;
            if Instant::now() > ends {
                break;
            }
            let (calls, tally) = (self.clone(), tally.clone());
            tokio::spawn(async move {
                calls.count_one(due, &tally).await;
                drop(place);
            });
            unsent -= 1;
        }
        drop(schedule);
        drop(room.acquire_many(self.most_in_flight as u32).await);
        callers.join_all().await;
        Tally { unsent, ..std::mem::take(&mut *tally.lock()) }
    }

    async fn count_one(&self, due: Instant, tally: &Mutex<Tally>) {
        let began = Instant::now();
        let outcome = tokio::time::timeout(self.timeout, self.call()).await.ok();
        // The server may end the call at its deadline, and a timer is up to a millisecond late.
        let outcome = outcome.filter(|_| began.elapsed() < self.timeout);
        let tally = &mut *tally.lock();
        match outcome.unwrap_or_else(|| Err(Status::new(DEADLINE_EXCEEDED, "Deadline Exceeded"))) {
            Ok(reply) => {
                tally.latencies.push(due.elapsed().as_secs_f64());
                let batch_size = fixed32(&reply, &self.batch_size_at).unwrap_or(1);
                tally.runs += 1.0 / f64::from(batch_size.max(1));
            }
            Err(status) => {
                *tally.errors.entry(status.code).or_default() += 1;
                tally.first_error.get_or_insert((status.code, status.message));
            }
        }
    }

    /// As gRPC's own clients do, it sends again what a connection that was closing never took.
    async fn call(&self) -> Result<Bytes, Status> {
        let turn = self.sent.fetch_add(1, Relaxed);
        let server = &self.servers[turn % self.servers.len()];
        let message = &self.messages[turn % self.messages.len()];
        let mut spent = 0;
        let response = loop {
            let (number, mut sender) = server.connection(spent).await?;
            let mut request = Request::new(());
            (*request.method_mut(), *request.uri_mut()) = (Method::POST, self.uri.clone());
            *request.headers_mut() = self.headers.clone();
            let (error, was_taken) = match sender.send_request(request, false) {
                Err(error) => (error, false),
                Ok((response, mut body)) => {
                    let _ = body.send_data(message.clone(), true); // The response says why not.
                    match response.await {
                        Ok(response) => break response,
                        Err(error) => {
                            let was_taken = !(error.is_go_away() && error.is_remote());
                            (error, was_taken)
                        }
                    }
                }
            };
            if was_taken || spent > 0 {
                return Err(broken(error));
            }
            spent = number;
        };
        let (head, mut body) = response.into_parts();
        let (mut deframer, mut reply) = (Deframer::default(), None);
        let mut ending = head.headers;
        if !ending.contains_key("grpc-status") {
            while let Some(chunk) = body.data().await {
                let mut chunk = chunk.map_err(broken)?;
                let _ = body.flow_control().release_capacity(chunk.len()); // It may have ended.
                reply = reply.or(deframer.take(&mut chunk, usize::MAX)?);
            }
            ending = body.trailers().await.map_err(broken)?.unwrap_or_default();
        }
        let code = ending.get("grpc-status").and_then(|code| code.to_str().ok()?.parse().ok());
        match (code, reply) {
            (Some(0), Some(reply)) => Ok(reply.data),
            (Some(0), None) => Err(Status::new(INTERNAL, "the call ended without a reply")),
            (None, _) => Err(Status::new(UNAVAILABLE, format!("the answer was {}", head.status))),
            (Some(code), _) => {
                let text = ending.get("grpc-message").map_or(&[][..], |text| text.as_bytes());
                Err(Status::new(code, percent_decode(text).decode_utf8_lossy()))
            }
        }
    }
}

fn broken(error: h2::Error) -> Status {
    let is_cancelled = error.reason() == Some(h2::Reason::CANCEL);
    Status::new(if is_cancelled { CANCELLED } else { UNAVAILABLE }, error.to_string())
}

/// Gives each instant as it comes. A thread can sleep for microseconds, and tokio's timers cannot.
fn paced(start: Instant, arrivals: Vec<f64>) -> mpsc::UnboundedReceiver<Instant> {
    let (sender, receiver) = mpsc::unbounded_channel();
    std::thread::spawn(move || {
        arrivals.into_iter().try_for_each(|seconds| {
            let due = start + Duration::from_secs_f64(seconds);
            std::thread::sleep(due.saturating_duration_since(Instant::now()));
            sender.send(due)
        })
    });
    receiver
}

fn fixed32(message: &[u8], path: &[u64]) -> Option<u32> {
    let Some((number, rest)) = path.split_first() else {
        return message.try_into().ok().map(u32::from_le_bytes);
    };
    let mut field = fields::field(message, 0).ok()?;
    while field.number != *number {
        field = fields::field(message, field.value.end).ok()?;
    }
    fixed32(&message[field.value], rest)
}
