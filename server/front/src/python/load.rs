//! `load`, for Python.

use super::callers::header_map;
use crate::framing;
use crate::load::{Calls, Server, Step};
use parking_lot::Mutex;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;
use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

const HEAR_SIGNALS_EVERY: Duration = Duration::from_millis(100);

#[derive(FromPyObject)]
pub struct GivenCalls {
    addresses: Vec<String>,
    uri: String,
    headers: Vec<(String, String)>,
    messages: Vec<PyBackedBytes>,
    timeout: f64,
    batch_size_at: Vec<u64>,
    most_in_flight: usize,
}

type GivenStep = (usize, usize, Vec<f64>, f64);
type Measured = (Vec<f64>, f64, HashMap<u8, usize>, Option<(u8, String)>, usize, f64, f64);

#[pyfunction]
pub fn make_load(
    py: Python<'_>,
    calls: GivenCalls,
    warm_up: GivenStep,
    measured: GivenStep,
) -> PyResult<Measured> {
    let messages = calls.messages.iter().map(|payload| {
        let mut message = framing::unsealed(payload.len());
        message.extend_from_slice(payload);
        framing::seal(&mut message).map_err(|status| PyValueError::new_err(status.message))?;
        Ok(message.into())
    });
    let calls = Arc::new(Calls {
        messages: messages.collect::<PyResult<_>>()?,
        servers: calls.addresses.into_iter().map(Server::at).collect(),
        uri: calls.uri.parse().map_err(|_| PyValueError::new_err(calls.uri))?,
        headers: header_map(calls.headers)?,
        timeout: Duration::from_secs_f64(calls.timeout),
        batch_size_at: calls.batch_size_at,
        most_in_flight: calls.most_in_flight,
        sent: 0.into(),
    });
    // When it last began to wait, and for how long it has waited.
    let idle = Arc::new(Mutex::new((Instant::now(), Duration::ZERO)));
    let (parked, woken) = (idle.clone(), idle.clone());
    let runtime = tokio::runtime::Builder::new_current_thread()
        .on_thread_park(move || parked.lock().0 = Instant::now())
        .on_thread_unpark(move || {
            let (since, total) = &mut *woken.lock();
            *total += since.elapsed();
        })
        .enable_all()
        .build()?;
    let step = |(callers, max_requests, arrivals, seconds): GivenStep| {
        calls.apply(Step { callers, max_requests, arrivals, seconds })
    };
    let measuring = async {
        step(warm_up).await;
        let (started, idle_before) = (Instant::now(), idle.lock().1);
        let tally = step(measured).await;
        let (seconds, idle) = (started.elapsed().as_secs_f64(), idle.lock().1 - idle_before);
        let busy = 1.0 - idle.as_secs_f64() / seconds;
        (tally.latencies, tally.runs, tally.errors, tally.first_error, tally.unsent, seconds, busy)
    };
    let interrupted = async {
        loop {
            tokio::time::sleep(HEAR_SIGNALS_EVERY).await;
            if let Err(error) = Python::attach(|py| py.check_signals()) {
                return error;
            }
        }
    };
    py.detach(|| {
        runtime.block_on(async {
            tokio::select! {
                measured = measuring => Ok(measured),
                error = interrupted => Err(error),
            }
        })
    })
}
