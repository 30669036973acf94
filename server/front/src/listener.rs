//! Accepts connections, makes room for them or turns them away, and says when each should end.

use crate::budget::UNCOUNTED_BYTES;
use crate::front::{Front, Phase};
use crate::inbox::Event;
use crate::replies::Account;
use crate::{grpc, http};
use bytes::Bytes;
use parking_lot::Mutex;
use std::collections::{HashMap, VecDeque};
use std::hash::{BuildHasher, RandomState};
use std::os::fd::{AsRawFd, OwnedFd};
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, UnixListener};
use tokio::sync::{Notify, watch};
use tokio::time::{Instant, sleep, sleep_until, timeout};
use tokio_rustls::TlsAcceptor;

// On a full port, a connection that has had no request for this long gives way to a new one.
const IDLE_ON_A_FULL_PORT: Duration = Duration::from_secs(2);
// If none has, this many more are let in, briefly, and for probes alone. The oldest of them gives
// way, or callers who keep trying would take them all.
const PLACES_FOR_PROBES: usize = 16;
const TIME_FOR_A_PROBE: Duration = Duration::from_secs(1);
// Finding the idle ones takes a pass over all, so several are noted at a time, and not often.
const SEARCH_EVERY: Duration = Duration::from_millis(100);
// A connection that has been told to close, and has no call, gets this long to do so.
const LINGER: Duration = Duration::from_secs(1);
// A gRPC client that has no call may take seconds to notice, and would fail its next one.
const LINGER_FOR_GRPC: Duration = Duration::from_secs(20);

pub trait Socket: AsyncRead + AsyncWrite + Send + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin> Socket for T {}

pub enum Listener {
    Tcp(TcpListener),
    Unix(UnixListener),
}

impl Listener {
    /// Call it inside the runtime, with a socket that is listening and does not block.
    pub fn adopt(socket: OwnedFd, is_unix: bool) -> std::io::Result<Self> {
        Ok(match is_unix {
            true => Self::Unix(UnixListener::from_std(socket.into())?),
            false => Self::Tcp(TcpListener::from_std(socket.into())?),
        })
    }

    async fn accept(&self) -> std::io::Result<(usize, Box<dyn Socket>)> {
        Ok(match self {
            Self::Tcp(listener) => {
                let socket = listener.accept().await?.0;
                let _ = socket.set_nodelay(true); // It fails if the caller has already gone.
                (socket.as_raw_fd() as usize, Box::new(socket))
            }
            Self::Unix(listener) => {
                let socket = listener.accept().await?.0;
                (socket.as_raw_fd() as usize, Box::new(socket))
            }
        })
    }
}

pub struct Port {
    pub front: Arc<Front>,
    pub is_grpc: bool,
    pub is_unix: bool,
    pub tls: Option<TlsAcceptor>,
    pub demands_certificate: bool,
    pub connections: Mutex<HashMap<u64, Arc<Connection>>>,
}

impl Port {
    pub async fn serve(self: Arc<Self>, listener: Listener, mut phase: watch::Receiver<Phase>) {
        let (mut idle, mut next_search, mut refused) = (Vec::new(), Instant::now(), 0u64);
        let mut for_probes = VecDeque::<Arc<Connection>>::new();
        let (front, name) = (&self.front, if self.is_grpc { "gRPC" } else { "HTTP" });
        for number in 0.. {
            let accepted = tokio::select! {
                // Closing would reset the connections that wait to be accepted.
                biased;
                accepted = listener.accept() => accepted,
                _ = phase.wait_for(|phase| *phase != Phase::Serving) => return,
            };
            for_probes.retain(|connection| !connection.is_leaving.load(Relaxed));
            let settings = &front.settings;
            let open = self.connections.lock().len().saturating_sub(for_probes.len());
            let excess = match &accepted {
                // The system gives out the lowest free number, so all below this one are in use.
                Ok((descriptor, _)) => (open + 1).saturating_sub(settings.max_connections).max(
                    (descriptor + 1 + PLACES_FOR_PROBES).saturating_sub(settings.max_descriptors),
                ),
                Err(error) if error.kind() == std::io::ErrorKind::ConnectionAborted => continue,
                Err(_) => usize::MAX,
            };
            if excess > 0 && idle.is_empty() && Instant::now() >= next_search {
                (idle, next_search) = (self.idlest_last(), Instant::now() + SEARCH_EVERY);
            }
            let has_room = excess == 0 || std::iter::from_fn(|| idle.pop()).any(|c| c.give_way());
            match accepted {
                Err(_) if has_room => {}
                Err(error) => {
                    let text = format!("The {name} port cannot take connections: {error}");
                    front.cold.push(Event::Warning(text));
                    sleep(LINGER).await;
                }
                Ok((_, socket)) => {
                    refused += u64::from(!has_room);
                    if !has_room && refused.is_power_of_two() {
                        let limit = match open >= settings.max_connections {
                            true => format!("its max_connections of {}", settings.max_connections),
                            false => "all the file descriptors that `ulimit -n` leaves it".into(),
                        };
                        let text = format!("The {name} port has {limit}; {refused} refused so far");
                        front.cold.push(Event::Warning(text));
                    }
                    let is_crowded =
                        for_probes.len() >= PLACES_FOR_PROBES || excess > PLACES_FOR_PROBES;
                    if has_room || !is_crowded || for_probes.pop_front().is_some_and(|c| c.evict())
                    {
                        let connection = Connection::new(self.clone(), !has_room);
                        if !has_room {
                            for_probes.push_back(connection.clone());
                        }
                        self.connections.lock().insert(number, connection.clone());
                        tokio::spawn(connection.serve(number, socket, phase.clone()));
                    }
                }
            }
            if excess > 0 {
                tokio::task::yield_now().await; // So that the one that gave way can close.
            }
        }
    }

    fn idlest_last(&self) -> Vec<Arc<Connection>> {
        let mut all: Vec<_> = self.connections.lock().values().cloned().collect();
        all.retain(|connection| connection.idle_for() >= IDLE_ON_A_FULL_PORT);
        all.sort_by_cached_key(|connection| connection.idle_for());
        all
    }
}

pub struct Connection {
    pub port: Arc<Port>,
    /// It came to a full port.
    pub is_for_probes: bool,
    pub has_certificate: AtomicBool,
    pub account: Arc<Account>,
    /// It has been told to give way, or has ended, and so has no place to give.
    is_leaving: AtomicBool,
    /// How many calls it has, and when one last ended.
    activity: Mutex<(usize, Instant)>,
    evicted: Notify,
}

/// A call in progress.
pub struct Busy(Arc<Connection>);

impl Drop for Busy {
    fn drop(&mut self) {
        let mut activity = self.0.activity.lock();
        *activity = (activity.0 - 1, Instant::now());
    }
}

impl Connection {
    fn new(port: Arc<Port>, is_for_probes: bool) -> Arc<Self> {
        Arc::new(Self {
            account: Account::new(&port.front.replies),
            is_leaving: AtomicBool::new(false),
            port,
            is_for_probes,
            has_certificate: AtomicBool::new(false),
            activity: Mutex::new((0, Instant::now())),
            evicted: Notify::new(),
        })
    }

    pub fn front(&self) -> &Arc<Front> {
        &self.port.front
    }

    pub fn busy(self: &Arc<Self>) -> Busy {
        self.activity.lock().0 += 1;
        Busy(self.clone())
    }

    pub fn reply(self: &Arc<Self>, data: Vec<u8>) -> Bytes {
        if data.len() <= UNCOUNTED_BYTES { data.into() } else { self.reply_then(data, || {}) }
    }

    /// Counts `data` as unread for as long as the result lives.
    pub fn reply_then(
        self: &Arc<Self>,
        data: Vec<u8>,
        mut on_written: impl FnMut() + Send + 'static,
    ) -> Bytes {
        let busy = self.busy();
        self.account.reply(data, move || {
            let _until_now = &busy;
            on_written();
        })
    }

    fn idle_for(&self) -> Duration {
        let (calls, last_ended) = *self.activity.lock();
        if calls == 0 { last_ended.elapsed() } else { Duration::ZERO }
    }

    fn give_way(&self) -> bool {
        self.idle_for() >= IDLE_ON_A_FULL_PORT && self.evict()
    }

    /// Whether that frees a place.
    fn evict(&self) -> bool {
        self.evicted.notify_one();
        !self.is_leaving.swap(true, Relaxed)
    }

    async fn serve(
        self: Arc<Self>,
        number: u64,
        socket: Box<dyn Socket>,
        mut phase: watch::Receiver<Phase>,
    ) {
        let abandoned = async {
            let _ = phase.wait_for(|phase| *phase == Phase::Abandoning).await;
            sleep(LINGER / 10).await; // For the refusals to be written.
        };
        tokio::select! {
            biased;
            _ = self.speak(socket) => {}
            _ = self.evicted.notified() => {}
            _ = self.account.stalled() => {}
            _ = abandoned => {}
            _ = sleep(TIME_FOR_A_PROBE), if self.is_for_probes => {}
        }
        self.is_leaving.store(true, Relaxed);
        self.port.connections.lock().remove(&number);
    }

    async fn speak(self: &Arc<Self>, socket: Box<dyn Socket>) -> Option<()> {
        let handshake = async {
            let socket: Box<dyn Socket> = match &self.port.tls {
                None => socket,
                Some(tls) => {
                    let secured = tls.accept(socket).await.ok()?;
                    self.has_certificate
                        .store(secured.get_ref().1.peer_certificates().is_some(), Relaxed);
                    Box::new(secured)
                }
            };
            if self.port.is_grpc { grpc::await_preface(socket).await } else { Some(socket) }
        };
        let draining = async {
            self.draining().await;
            sleep(LINGER).await;
        };
        let socket = tokio::select! {
            socket = timeout(self.front().settings.read_timeout, handshake) => socket.ok()??,
            _ = draining => return None,
        };
        match self.port.is_grpc {
            true => grpc::serve(self, socket).await,
            false => http::serve(self, socket).await,
        }
        Some(())
    }

    /// Runs `speaking`, and calls `say_goodbye` when the server drains or it is idle or old.
    pub async fn until_done<F: Future>(
        &self,
        speaking: F,
        say_goodbye: impl FnOnce(Pin<&mut F>),
    ) -> Option<F::Output> {
        let (mut speaking, settings) = (pin!(speaking), &self.front().settings);
        // Within a tenth either way, so that those who came together do not come back together.
        let spread = 0.9 + 0.2 * RandomState::new().hash_one(()) as f64 / u64::MAX as f64;
        let age = settings.max_connection_age.filter(|_| self.port.is_grpc);
        let age = age.map(|age| age.mul_f64(spread));
        let draining = async {
            self.draining().await;
            if !self.port.is_grpc {
                // HTTP/1 has no way to say so first, and one more request may be on its way.
                sleep(LINGER).await;
            }
        };
        let time_to_go = async {
            tokio::select! {
                _ = draining => {}
                _ = self.idle(settings.idle_timeout) => {}
                _ = sleep(age.unwrap_or_default()), if age.is_some() => {}
            }
        };
        if let Some(ended) = before(speaking.as_mut(), time_to_go).await {
            return Some(ended);
        }
        say_goodbye(speaking.as_mut());
        let lingered = async {
            if self.port.is_grpc {
                let _ = timeout(LINGER_FOR_GRPC.min(settings.read_timeout), self.draining()).await;
            }
            sleep(LINGER).await;
            self.idle(LINGER).await;
        };
        before(speaking, lingered).await
    }

    async fn draining(&self) {
        let _ = self.front().phase.subscribe().wait_for(|phase| *phase != Phase::Serving).await;
    }

    async fn idle(&self, period: Duration) {
        while let Some(left) = period.checked_sub(self.idle_for()) {
            sleep_until(Instant::now() + left).await;
        }
    }
}

/// What `first` gives, unless `second` ends sooner.
async fn before<F: Future>(first: Pin<&mut F>, second: impl Future) -> Option<F::Output> {
    tokio::select! {
        biased;
        output = first => Some(output),
        _ = second => None,
    }
}
