//! The boundary with Python, which `transports/compiled/_front.pyi` describes.

mod buffers;
mod callers;
mod counts;
mod load;

use crate::budget::Share;
use crate::front::{self, Kind, Phase, Settings};
use crate::inbox::{Event, Member};
use crate::listener::{Listener, Port};
use crate::numbers::Dtype;
use crate::template::{Piece, Template};
use buffers::joined;
use bytes::Bytes;
use callers::{Callers, Stream, header_map};
use parking_lot::Mutex;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;
use pyo3::types::PyTuple;
use std::collections::HashSet;
use std::os::fd::IntoRawFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

const LARGE_REQUEST_BYTES: usize = 128 * 1024;
// Copying more would keep the lane from other callers for over some milliseconds.
const COPIED_ON_THE_LANE_BYTES: usize = 16 << 20;

#[derive(FromPyObject)]
struct Options {
    hot: Vec<String>,
    cold: Vec<String>,
    streams: Vec<String>,
    probes: HashSet<String>,
    asks_for_tokens: bool,
    uncommon_headers: Vec<String>,
    not_started: Vec<(String, String)>,
    max_request_bytes: usize,
    max_bytes_in_flight: usize,
    max_connections: usize,
    max_descriptors: usize,
    read_timeout_s: f64,
    idle_timeout_s: f64,
    max_connection_age_s: f64,
    threads: usize,
}

#[derive(FromPyObject)]
struct Tls {
    cert_pem: PyBackedBytes,
    key_pem: PyBackedBytes,
    client_ca_pem: Option<PyBackedBytes>,
}

#[derive(FromPyObject)]
enum GivenPiece {
    Fixed(PyBackedBytes),
    Raw(usize, usize),
    Numbers(usize, String, Vec<usize>),
    Id(Option<usize>),
}

/// One instant, as Rust and as `time.monotonic` have it.
#[derive(Clone, Copy)]
struct Clock(Instant, f64);

impl Clock {
    fn seconds(self, deadline: Option<Instant>) -> f64 {
        deadline.map_or(f64::INFINITY, |at| self.1 + at.duration_since(self.0).as_secs_f64())
    }
}

#[pyclass(frozen)]
struct Front {
    front: Arc<front::Front>,
    runtime: tokio::runtime::Handle,
    thread: Mutex<Option<std::thread::JoinHandle<()>>>,
    clock: Clock,
}

#[pymethods]
impl Front {
    /// `now` is read first, so Python's deadlines fall just before ours.
    #[new]
    fn new(options: Options, now: f64) -> PyResult<Self> {
        let clock = Clock(Instant::now(), now);
        let kinds =
            [(options.hot, Kind::Hot), (options.cold, Kind::Cold), (options.streams, Kind::Stream)];
        let methods = kinds
            .into_iter()
            .flat_map(|(paths, kind)| paths.into_iter().map(move |path| (path, kind)));
        let age = Duration::from_secs_f64(options.max_connection_age_s);
        let settings = Settings {
            methods: methods.collect(),
            probes: options.probes,
            asks_for_tokens: options.asks_for_tokens,
            uncommon_headers: options.uncommon_headers,
            not_started: header_map(options.not_started)?,
            max_request_bytes: options.max_request_bytes,
            max_bytes_in_flight: options.max_bytes_in_flight,
            max_connections: options.max_connections,
            max_descriptors: options.max_descriptors,
            read_timeout: Duration::from_secs_f64(options.read_timeout_s),
            idle_timeout: Duration::from_secs_f64(options.idle_timeout_s),
            max_connection_age: Some(age).filter(|age| !age.is_zero()),
        };
        let (front, runtime, thread) = front::Front::start(settings, options.threads)?;
        Ok(Self { front, runtime, thread: Mutex::new(Some(thread)), clock })
    }

    fn listen(
        &self,
        descriptor: i32,
        is_unix: bool,
        is_grpc: bool,
        tls: Option<Tls>,
    ) -> PyResult<()> {
        let _inside = self.runtime.enter();
        let listener = Listener::adopt(buffers::duplicate(descriptor)?, is_unix)?;
        let demands_certificate = tls.as_ref().is_some_and(|tls| tls.client_ca_pem.is_some());
        let tls = tls.map(|tls| {
            crate::tls::acceptor(&tls.cert_pem, &tls.key_pem, tls.client_ca_pem.as_deref(), is_grpc)
        });
        let tls = tls.transpose().map_err(|error| PyValueError::new_err(error.to_string()))?;
        let port = Port {
            front: self.front.clone(),
            is_grpc,
            is_unix,
            tls,
            demands_certificate,
            connections: Mutex::default(),
        };
        self.runtime.spawn(Arc::new(port).serve(listener, self.front.phase.subscribe()));
        Ok(())
    }

    fn take<'py>(
        &self,
        py: Python<'py>,
        is_cold: bool,
    ) -> PyResult<Option<Vec<Bound<'py, PyTuple>>>> {
        let inbox = if is_cold { &self.front.cold } else { &self.front.hot };
        let Some(turn) = py.detach(|| inbox.take()) else { return Ok(None) };
        let bundles = turn.bundles.into_values().flat_map(|(template, members)| {
            in_bundles(members).into_iter().map(move |members| self.bundle(py, &template, members))
        });
        let events = turn.events.into_iter().map(|event| self.event(py, event, is_cold));
        let departures = turn.has_departures.then(|| ("departures",).into_pyobject(py));
        bundles.chain(events).chain(departures).collect::<PyResult<_>>().map(Some)
    }

    fn learn(
        &self,
        path: &str,
        handler: Py<PyAny>,
        tensors: usize,
        pieces: Vec<GivenPiece>,
        late: Option<(f64, u16, PyBackedBytes)>,
    ) -> bool {
        let late = late.and_then(|(seconds, status, body)| {
            Some((Duration::try_from_secs_f64(seconds).ok()?, status, body.to_vec().into()))
        });
        let handler = Box::new(handler);
        let pieces = pieces.into_iter().map(|piece| {
            Some(match piece {
                GivenPiece::Fixed(bytes) => Piece::Fixed(bytes.to_vec()),
                GivenPiece::Raw(tensor, length) => Piece::Raw { tensor, length },
                GivenPiece::Numbers(tensor, dtype, shape) => {
                    Piece::Numbers { tensor, dtype: Dtype::named(&dtype)?, shape }
                }
                GivenPiece::Id(length) => length.map_or(Piece::QuotedId, Piece::Id),
            })
        });
        pieces.collect::<Option<_>>().is_some_and(|pieces| {
            self.front.templates.learn(path, Template { handler, late, tensors, pieces })
        })
    }

    fn forget_templates(&self) {
        self.front.templates.forget();
    }

    fn expect_replies(&self, bytes: usize) {
        self.front.replies.largest_declared.store(bytes, Relaxed);
    }

    fn forget_tokens(&self) {
        self.front.forget_tokens();
    }

    fn drain(&self, py: Python<'_>, seconds: f64, abandon: bool) -> bool {
        let phase = &self.front.phase;
        phase.send_replace(if abandon { Phase::Abandoning } else { Phase::Draining });
        let closed =
            async { tokio::time::timeout(Duration::from_secs_f64(seconds), phase.closed()).await };
        py.detach(|| self.runtime.block_on(closed).is_ok())
    }

    fn is_running(&self) -> bool {
        self.thread.lock().as_ref().is_some_and(|thread| !thread.is_finished())
    }

    fn close(&self, py: Python<'_>) {
        self.front.close();
        let thread = self.thread.lock().take();
        py.detach(|| thread.map(|thread| thread.join().is_ok()));
    }
}

impl Front {
    fn bundle<'py>(
        &self,
        py: Python<'py>,
        template: &Template,
        mut members: Vec<Member>,
    ) -> PyResult<Bound<'py, PyTuple>> {
        let mut deadlines = None;
        if members.iter().any(|member| member.caller.deadline.is_some()) {
            members
                .sort_by_key(|member| (member.caller.deadline.is_none(), member.caller.deadline));
            deadlines = Some(
                members.iter().map(|m| self.clock.seconds(m.caller.deadline)).collect::<Vec<_>>(),
            );
        }
        let tensors = (0..members[0].tensors.len()).map(|index| match &members[..] {
            [only] if is_large(only) => buffers::lent(py, only.tensors[index].clone()),
            _ => joined(py, &members.iter().map(|m| &m.tensors[index][..]).collect::<Vec<_>>()),
        });
        let buffers = tensors.collect::<PyResult<Vec<_>>>()?;
        let callers = members.into_iter().map(|member| {
            let mut caller = member.caller;
            // A slice would keep the whole message for as long as the caller waits.
            caller.id = Bytes::copy_from_slice(&caller.id);
            caller
        });
        let handler = template.handler.downcast_ref::<Py<PyAny>>();
        ("bundle", handler, Callers::new(&self.front, callers.collect()), buffers, deadlines)
            .into_pyobject(py)
    }

    fn event<'py>(
        &self,
        py: Python<'py>,
        event: Event,
        is_cold: bool,
    ) -> PyResult<Bound<'py, PyTuple>> {
        let payload = |message: Bytes, share| match message.len() > COPIED_ON_THE_LANE_BYTES {
            true if !is_cold => {
                buffers::lent(py, Bytes::from_owner(Counted { message, _share: share }))
            }
            _ => joined(py, &[&message]),
        };
        match event {
            Event::Call { path, caller, message, share } => {
                let deadline = self.clock.seconds(caller.deadline);
                let callers = Callers::new(&self.front, vec![caller]);
                ("call", path, callers, payload(message, share)?, deadline).into_pyobject(py)
            }
            Event::Ask { path, is_grpc, caller } => {
                ("ask", path, Callers::new(&self.front, vec![caller]), is_grpc).into_pyobject(py)
            }
            Event::Open { stream, path, deadline, headers, commands } => {
                ("open", stream, path, Stream { commands, headers }, self.clock.seconds(deadline))
                    .into_pyobject(py)
            }
            Event::Message { stream, message, share } => {
                ("message", stream, payload(message, share)?).into_pyobject(py)
            }
            Event::End(stream) => ("end", stream).into_pyobject(py),
            Event::Written(stream) => ("written", stream).into_pyobject(py),
            Event::Closed(stream) => ("closed", stream).into_pyobject(py),
            Event::Connection(socket) => ("connection", socket.into_raw_fd()).into_pyobject(py),
            Event::TurnedAway(reason) => ("turned_away", reason).into_pyobject(py),
            Event::Warning(text) => ("warning", text).into_pyobject(py),
        }
    }
}

/// A message that counts as arriving for as long as it lives.
struct Counted {
    message: Bytes,
    _share: Share,
}

impl AsRef<[u8]> for Counted {
    fn as_ref(&self) -> &[u8] {
        &self.message
    }
}

fn is_large(member: &Member) -> bool {
    member.tensors.iter().map(|tensor| tensor.len()).sum::<usize>() >= LARGE_REQUEST_BYTES
}

/// Large requests go one by one. Joining them would cost more than Python's work for each.
fn in_bundles(members: Vec<Member>) -> Vec<Vec<Member>> {
    match is_large(&members[0]) {
        true => members.into_iter().map(|member| vec![member]).collect(),
        false => vec![members],
    }
}

#[pymodule]
fn _front(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add("CERTIFIED", crate::http::CERTIFIED)?;
    module.add_function(wrap_pyfunction!(buffers::copied, module)?)?;
    module.add_function(wrap_pyfunction!(load::make_load, module)?)?;
    module.add_class::<counts::PartCounter>()?;
    module.add_class::<Front>()?;
    module.add_class::<Callers>()?;
    module.add_class::<Stream>()
}
