//! How Python answers. Any of its threads may, and none is ever blocked.

use super::buffers::{contents, politely};
use crate::framing;
use crate::front::Front;
use crate::inbox::{Answer, Caller, Command};
use crate::numbers::Dtype;
use crate::reply::Part;
use crate::status::Status;
use hyper::header::{AUTHORIZATION, HeaderMap, HeaderName, HeaderValue};
use parking_lot::Mutex;
use pyo3::buffer::PyBuffer;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyInt, PyTuple};
use std::sync::Arc;
use tokio::sync::mpsc;

type Headers = Vec<(String, String)>;

/// A part of a reply, which keeps what a `Part` borrows.
enum Given<'py> {
    Fixed(Bound<'py, PyBytes>),
    Raw(PyBuffer<u8>),
    Numbers(PyBuffer<u8>, Dtype, Vec<usize>),
    IdField(u8),
    IdBetween(Bound<'py, PyBytes>, Bound<'py, PyBytes>),
}

impl<'py> Given<'py> {
    /// By hand, since a derived conversion makes an exception for each kind that it is not.
    fn of(part: &Bound<'py, PyAny>) -> PyResult<Self> {
        if let Ok(bytes) = part.cast::<PyBytes>() {
            return Ok(Self::Fixed(bytes.clone()));
        }
        if part.is_instance_of::<PyInt>() {
            return Ok(Self::IdField(part.extract()?));
        }
        match part.cast::<PyTuple>()?.len() {
            1 => Ok(Self::Raw(part.extract::<(_,)>()?.0)),
            2 => part.extract().map(|(before, after)| Self::IdBetween(before, after)),
            _ => {
                let (data, name, shape): (_, String, _) = part.extract()?;
                let dtype = Dtype::named(&name).ok_or_else(|| PyValueError::new_err(name))?;
                Ok(Self::Numbers(data, dtype, shape))
            }
        }
    }

    fn part(&self) -> PyResult<Part<'_>> {
        Ok(match self {
            Self::Fixed(bytes) => Part::Fixed(bytes.as_bytes()),
            Self::Raw(data) => Part::Raw(contents(data)?),
            Self::Numbers(data, dtype, shape) => {
                Part::Numbers(contents(data)?, *dtype, shape.clone())
            }
            Self::IdField(tag) => Part::IdField(*tag),
            Self::IdBetween(before, after) => Part::IdBetween(before.as_bytes(), after.as_bytes()),
        })
    }
}

/// Those who have not been answered when it is freed get an internal error.
#[pyclass(frozen)]
pub struct Callers {
    front: Arc<Front>,
    callers: Mutex<Vec<Caller>>,
}

impl Callers {
    pub fn new(front: &Arc<Front>, callers: Vec<Caller>) -> Self {
        Self { front: front.clone(), callers: Mutex::new(callers) }
    }

    fn answer_each(&self, mut answer: impl FnMut(usize, &Caller) -> Answer) {
        let callers = std::mem::take(&mut *self.callers.lock()).into_iter().enumerate();
        let answers = callers.map(|(index, caller)| (answer(index, &caller), caller.answer));
        self.front.answer(answers.map(|(answer, caller)| (caller, answer)).collect());
    }
}

#[pymethods]
impl Callers {
    fn __len__(&self) -> usize {
        self.callers.lock().len()
    }

    fn cut(&self, count: usize) -> Self {
        let mut callers = self.callers.lock();
        let count = count.min(callers.len());
        Self::new(&self.front, callers.drain(..count).collect())
    }

    fn any_gone(&self) -> bool {
        self.callers.lock().iter().any(|caller| caller.answer.is_closed())
    }

    fn ids(&self) -> Vec<Vec<u8>> {
        self.callers.lock().iter().map(|caller| caller.id.to_vec()).collect()
    }

    fn headers(&self, name: &str) -> Vec<String> {
        self.callers.lock().iter().map(|caller| text_of(&caller.headers, name)).collect()
    }

    #[pyo3(signature = (parts, http = None))]
    fn reply(
        &self,
        py: Python<'_>,
        parts: Vec<Bound<'_, PyAny>>,
        http: Option<(u16, Headers)>,
    ) -> PyResult<()> {
        let given = parts.iter().map(Given::of).collect::<PyResult<Vec<_>>>()?;
        let parts = given.iter().map(Given::part).collect::<PyResult<Vec<_>>>()?;
        let http = http
            .map(|(status, headers)| header_map(headers).map(|map| (status, map)))
            .transpose()?;
        let members = self.__len__().max(1);
        if !parts.iter().all(|part| part.fits(members)) {
            return Err(PyValueError::new_err("an output cannot be shared among the callers"));
        }
        let size: usize = parts.iter().map(|part| part.size(members)).sum();
        politely(py, size * members, || {
            self.answer_each(|index, caller| {
                let mut body =
                    if http.is_some() { Vec::with_capacity(size) } else { framing::unsealed(size) };
                parts.iter().for_each(|part| part.write(index, members, &caller.id, &mut body));
                match &http {
                    Some((status, headers)) => {
                        Answer::Http { status: *status, headers: headers.clone(), body }
                    }
                    None => framing::seal(&mut body)
                        .map_or_else(Answer::Status, |()| Answer::Message(body)),
                }
            });
        });
        Ok(())
    }

    fn fail(&self, code: u8, message: String, trailers: Headers) -> PyResult<()> {
        let status = Status { code, message, trailers: header_map(trailers)? };
        self.answer_each(|_, _| Answer::Status(status.clone()));
        Ok(())
    }

    fn let_in(&self, path: &str) {
        self.answer_each(|_, caller| {
            let token = caller.headers.get(AUTHORIZATION).map(|value| value.as_bytes().to_vec());
            self.front.admit(path.into(), token.unwrap_or_default());
            Answer::Proceed
        });
    }
}

/// A command is dropped if the stream has ended, which Python learns from an event.
#[pyclass(frozen)]
pub struct Stream {
    pub commands: mpsc::UnboundedSender<Command>,
    pub headers: HeaderMap,
}

#[pymethods]
impl Stream {
    fn header(&self, name: &str) -> String {
        text_of(&self.headers, name)
    }

    fn read(&self) {
        let _ = self.commands.send(Command::Read);
    }

    fn write(&self, py: Python<'_>, payload: &[u8]) {
        let _ = self.commands.send(politely(py, payload.len(), || {
            let mut message = framing::unsealed(payload.len());
            message.extend_from_slice(payload);
            framing::seal(&mut message).map_or_else(Command::Finish, |()| Command::Write(message))
        }));
    }

    fn finish(&self, code: u8, message: String, trailers: Headers) -> PyResult<()> {
        let status = Status { code, message, trailers: header_map(trailers)? };
        let _ = self.commands.send(Command::Finish(status));
        Ok(())
    }
}

fn text_of(headers: &HeaderMap, name: &str) -> String {
    headers
        .get(name)
        .map(|value| String::from_utf8_lossy(value.as_bytes()).into())
        .unwrap_or_default()
}

pub fn header_map(headers: Headers) -> PyResult<HeaderMap> {
    let pairs = headers.into_iter().map(|(name, value)| {
        Some((HeaderName::try_from(name).ok()?, HeaderValue::try_from(value).ok()?))
    });
    pairs.collect::<Option<_>>().ok_or_else(|| PyValueError::new_err("a header cannot be sent"))
}
