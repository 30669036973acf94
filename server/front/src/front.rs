//! What all connections share, and the threads that serve them.

use crate::budget::Budget;
use crate::http::Backends;
use crate::inbox::{Answer, Caller, Event, Inbox};
use crate::replies::Replies;
use crate::status::{INTERNAL, Status};
use crate::template::Templates;
use bytes::Bytes;
use hyper::HeaderMap;
use hyper::header::AUTHORIZATION;
use parking_lot::RwLock;
use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::Duration;
use tokio::runtime::{Builder, Handle};
use tokio::sync::{mpsc, oneshot, watch};

const MOST_ADMITTED: usize = 4096;
// How many tasks run before the sockets are looked at again.
const TASKS_PER_POLL: u32 = 1024;

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Hot,
    Cold,
    Stream,
}

pub struct Settings {
    pub methods: HashMap<String, Kind>,
    /// The methods and routes that answer anyone, even on a full port.
    pub probes: HashSet<String>,
    pub asks_for_tokens: bool,
    /// A request with one of these headers fits no template.
    pub uncommon_headers: Vec<String>,
    /// The trailer that says that nothing ran.
    pub not_started: HeaderMap,
    pub max_request_bytes: usize,
    pub max_bytes_in_flight: usize,
    pub max_connections: usize,
    /// No connection gets a file descriptor with this number or a higher one.
    pub max_descriptors: usize,
    pub read_timeout: Duration,
    pub idle_timeout: Duration,
    pub max_connection_age: Option<Duration>,
}

#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub enum Phase {
    Serving,
    /// No new connections. The open ones finish their calls.
    Draining,
    /// The grace is over.
    Abandoning,
}

type Answers = Vec<(oneshot::Sender<Answer>, Answer)>;

pub struct Front {
    pub settings: Settings,
    pub templates: Templates,
    /// For the thread that takes in requests.
    pub hot: Inbox,
    /// For what must be answered even if that thread is stuck.
    pub cold: Inbox,
    pub arriving: Arc<Budget>,
    pub replies: Arc<Replies>,
    pub backends: Backends,
    pub streams_opened: AtomicU64,
    /// Each listener and each connection holds a receiver, so `closed` waits for them all.
    pub phase: watch::Sender<Phase>,
    /// The paths that each `authorization` has been let in to.
    admitted: RwLock<HashMap<Vec<u8>, HashSet<String>>>,
    answers: mpsc::UnboundedSender<Option<Answers>>,
}

impl Front {
    /// Also returns a handle to its threads, and the one that ends after `close`.
    pub fn start(
        settings: Settings,
        threads: usize,
    ) -> std::io::Result<(Arc<Self>, Handle, std::thread::JoinHandle<()>)> {
        let (answers, mut to_send) = mpsc::unbounded_channel();
        let front = Arc::new(Self {
            templates: Templates::default(),
            hot: Inbox::default(),
            cold: Inbox::eager(),
            arriving: Budget::new(settings.max_bytes_in_flight),
            replies: Replies::new(settings.max_bytes_in_flight),
            backends: Backends::default(),
            streams_opened: AtomicU64::new(0),
            phase: watch::Sender::new(Phase::Serving),
            admitted: RwLock::default(),
            answers,
            settings,
        });
        let mut builder = match threads {
            1 => Builder::new_current_thread(),
            _ => Builder::new_multi_thread(),
        };
        let parked = front.clone();
        let runtime = builder
            .worker_threads(threads)
            .max_blocking_threads(threads + 1)
            .thread_name("carpool-front")
            .event_interval(TASKS_PER_POLL)
            .on_thread_park(move || parked.end_turn())
            .enable_all()
            .build()?;
        let handle = runtime.handle().clone();
        let sending = runtime.spawn(async move {
            while let Some(Some(answers)) = to_send.recv().await {
                for (caller, answer) in answers {
                    let _ = caller.send(answer); // It may have gone.
                }
            }
        });
        let closing = front.clone();
        let thread = std::thread::Builder::new().name("carpool-front".into()).spawn(move || {
            let _ = runtime.block_on(sending);
            drop(runtime);
            closing.hot.close();
            closing.cold.close();
        })?;
        Ok((front, handle, thread))
    }

    pub fn end_turn(&self) {
        self.hot.end_turn();
    }

    /// For any thread. One wake-up serves them all.
    pub fn answer(&self, answers: Answers) {
        let _ = self.answers.send(Some(answers)); // After `close`, nobody is waiting.
    }

    pub fn close(&self) {
        let _ = self.answers.send(None);
    }

    /// Asks Python, unless that has let this token in before.
    pub async fn check_token(
        &self,
        path: &str,
        headers: &HeaderMap,
        is_grpc: bool,
    ) -> Result<(), Status> {
        if !self.settings.asks_for_tokens || self.settings.probes.contains(path) {
            return Ok(());
        }
        // The map's hash has a secret key, so the time of a miss tells nothing of any token.
        let token = headers.get(AUTHORIZATION).map_or(&[][..], |value| value.as_bytes());
        if self.admitted.read().get(token).is_some_and(|paths| paths.contains(path)) {
            return Ok(());
        }
        let asked = self.cold.exchange(|answer| {
            let caller =
                Caller { answer, deadline: None, headers: headers.clone(), id: Bytes::new() };
            self.cold.push(Event::Ask { path: path.into(), is_grpc, caller });
        });
        match asked.await {
            Some(Answer::Proceed) => Ok(()),
            Some(Answer::Status(refusal)) => Err(refusal),
            _ => Err(unanswered()),
        }
    }

    pub fn admit(&self, path: String, token: Vec<u8>) {
        let mut admitted = self.admitted.write();
        if admitted.values().map(HashSet::len).sum::<usize>() >= MOST_ADMITTED {
            admitted.clear();
        }
        admitted.entry(token).or_default().insert(path);
    }

    pub fn forget_tokens(&self) {
        self.admitted.write().clear();
    }

    pub fn may_fit_a_template(&self, headers: &HeaderMap) -> bool {
        !self.settings.uncommon_headers.iter().any(|name| headers.contains_key(name))
    }

    /// A refusal for want of room, which `reason` counts.
    pub fn turn_away(&self, reason: &'static str, code: u8, message: String) -> Status {
        self.cold.push(Event::TurnedAway(reason));
        Status { code, message, trailers: self.settings.not_started.clone() }
    }
}

pub fn unanswered() -> Status {
    Status::new(INTERNAL, "the server failed; its log has the cause")
}
