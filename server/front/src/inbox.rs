//! What waits for one of Python's threads.
//!
//! That thread is woken when the sockets have nothing more, so that it takes a whole turn's
//! requests at once. Under a load that never pauses it is woken by the time.

use crate::budget::Share;
use crate::status::Status;
use crate::template::{Holes, Template};
use bytes::Bytes;
use hyper::HeaderMap;
use parking_lot::{Condvar, Mutex};
use std::collections::HashMap;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::{Duration, Instant};
use tokio::sync::{mpsc, oneshot};

const LONGEST_TURN: Duration = Duration::from_millis(1);

pub enum Answer {
    /// A gRPC message, with its prefix.
    Message(Vec<u8>),
    Status(Status),
    Http {
        status: u16,
        headers: HeaderMap,
        body: Vec<u8>,
    },
    /// Leave to go on, for a caller whose token was asked about.
    Proceed,
}

pub struct Caller {
    /// It is closed if the caller has gone.
    pub answer: oneshot::Sender<Answer>,
    pub deadline: Option<Instant>,
    pub headers: HeaderMap,
    pub id: Bytes,
}

pub struct Member {
    pub caller: Caller,
    pub tensors: Vec<Bytes>,
    pub share: Share,
}

/// What Python asks of a stream.
pub enum Command {
    Read,
    Write(Vec<u8>),
    Finish(Status),
}

pub enum Event {
    /// A message that fits no template.
    Call {
        path: String,
        caller: Caller,
        message: Bytes,
        share: Share,
    },
    /// Whether the caller's token lets it in.
    Ask {
        path: String,
        is_grpc: bool,
        caller: Caller,
    },
    Open {
        stream: u64,
        path: String,
        deadline: Option<Instant>,
        headers: HeaderMap,
        commands: mpsc::UnboundedSender<Command>,
    },
    Message {
        stream: u64,
        message: Bytes,
        share: Share,
    },
    End(u64),
    Written(u64),
    Closed(u64),
    /// The far end of a connection on which HTTP requests will be passed on.
    Connection(OwnedFd),
    TurnedAway(&'static str),
    Warning(String),
}

#[derive(Default)]
pub struct Turn {
    /// By the address of their template.
    pub bundles: HashMap<usize, (Arc<Template>, Vec<Member>)>,
    pub events: Vec<Event>,
    /// Whether any caller has gone without its answer.
    pub has_departures: bool,
}

#[derive(Default)]
struct State {
    turn: Turn,
    began: Option<Instant>,
    is_due: bool,
    is_closed: bool,
}

#[derive(Default)]
pub struct Inbox {
    state: Mutex<State>,
    due: Condvar,
    is_eager: bool,
}

impl Inbox {
    /// One whose thread is woken at once. A lone probe would wait for ever for a pause in the load.
    pub fn eager() -> Self {
        Self { is_eager: true, ..Self::default() }
    }

    pub fn push(&self, event: Event) {
        self.add(|turn| turn.events.push(event));
    }

    pub fn push_member(
        &self,
        template: Arc<Template>,
        mut caller: Caller,
        holes: Holes,
        share: Share,
    ) {
        caller.id = holes.id;
        let member = Member { caller, tensors: holes.tensors, share };
        let key = Arc::as_ptr(&template).addr();
        self.add(|turn| turn.bundles.entry(key).or_insert((template, Vec::new())).1.push(member));
    }

    pub fn note_departure(&self) {
        self.add(|turn| turn.has_departures = true);
    }

    pub fn end_turn(&self) {
        let mut state = self.state.lock();
        if state.began.is_some() && !state.is_due {
            state.is_due = true;
            drop(state);
            self.due.notify_one();
        }
    }

    /// Waits for a turn. There is none once the inbox has been closed and emptied.
    pub fn take(&self) -> Option<Turn> {
        let mut state = self.state.lock();
        self.due.wait_while(&mut state, |state| !(state.is_due || state.is_closed));
        state.is_due = false;
        state.began.take().map(|_| std::mem::take(&mut state.turn))
    }

    pub fn close(&self) {
        self.state.lock().is_closed = true;
        self.due.notify_all();
    }

    fn add(&self, change: impl FnOnce(&mut Turn)) {
        let (mut state, now) = (self.state.lock(), Instant::now());
        change(&mut state.turn);
        let began = *state.began.get_or_insert(now);
        drop(state);
        if self.is_eager || now.saturating_duration_since(began) > LONGEST_TURN {
            self.end_turn();
        }
    }

    /// Waits for the answer to what `submit` queues. If this is dropped first, Python is told.
    pub async fn exchange(&self, submit: impl FnOnce(oneshot::Sender<Answer>)) -> Option<Answer> {
        struct Waiting<'a>(&'a Inbox, Option<oneshot::Receiver<Answer>>);

        impl Drop for Waiting<'_> {
            fn drop(&mut self) {
                if let Some(receiver) = self.1.take() {
                    drop(receiver); // First, so that Python finds the caller gone.
                    self.0.note_departure();
                }
            }
        }

        let (sender, receiver) = oneshot::channel();
        submit(sender);
        let mut waiting = Waiting(self, None);
        let answer = waiting.1.insert(receiver).await.ok();
        waiting.1 = None;
        answer
    }
}
