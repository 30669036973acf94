//! Memory and descriptors that cross the boundary. It has all of this crate's `unsafe`.

#![allow(unsafe_code)]

use pyo3::buffer::PyBuffer;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use std::mem::MaybeUninit;
use std::os::fd::{BorrowedFd, OwnedFd};

// Copying less takes less time than getting the GIL back may.
const WITH_THE_GIL_BYTES: usize = 256 * 1024;

/// Lets other Python threads run meanwhile, if `work` has this many bytes to go through.
pub fn politely<T: Send>(py: Python<'_>, bytes: usize, work: impl FnOnce() -> T + Send) -> T {
    if bytes < WITH_THE_GIL_BYTES { work() } else { py.detach(work) }
}

/// One `bytes` that holds them all.
pub fn joined<'py>(py: Python<'py>, pieces: &[&[u8]]) -> PyResult<Bound<'py, PyAny>> {
    let length: usize = pieces.iter().map(|piece| piece.len()).sum();
    // SAFETY: a null source asks for `length` bytes that are ours to fill until the object is
    // shared. PyO3's safe way would first write zeros to them all, with the GIL held.
    let (object, mut room) = unsafe {
        let made = pyo3::ffi::PyBytes_FromStringAndSize(std::ptr::null(), length as isize);
        let object = Bound::from_owned_ptr_or_err(py, made)?;
        let start = pyo3::ffi::PyBytes_AsString(made).cast::<MaybeUninit<u8>>();
        (object, std::slice::from_raw_parts_mut(start, length))
    };
    politely(py, length, || {
        for piece in pieces {
            let (place, rest) = std::mem::take(&mut room).split_at_mut(piece.len());
            // SAFETY: both are `piece.len()` long, and `place` is in an object that is new.
            unsafe {
                std::ptr::copy_nonoverlapping(
                    piece.as_ptr(),
                    place.as_mut_ptr().cast(),
                    piece.len(),
                )
            };
            room = rest;
        }
    });
    Ok(object)
}

#[pyfunction]
pub fn copied(py: Python<'_>, view: PyBuffer<u8>) -> PyResult<Bound<'_, PyAny>> {
    joined(py, &[contents(&view)?])
}

#[pyclass(frozen)]
struct Lender(bytes::Bytes);

#[pymethods]
impl Lender {
    unsafe fn __getbuffer__(
        this: Bound<'_, Self>,
        view: *mut pyo3::ffi::Py_buffer,
        flags: i32,
    ) -> PyResult<()> {
        let (data, is_read_only) = (&this.get().0, 1);
        let (start, length) = (data.as_ptr().cast_mut().cast(), data.len() as isize);
        // SAFETY: `view` is Python's to fill. It gets a reference to `this`, whose bytes never move.
        match unsafe {
            pyo3::ffi::PyBuffer_FillInfo(view, this.as_ptr(), start, length, is_read_only, flags)
        } {
            0 => Ok(()),
            _ => Err(PyErr::fetch(this.py())),
        }
    }
}

/// A read-only `memoryview`, with no copy.
pub fn lent(py: Python<'_>, data: bytes::Bytes) -> PyResult<Bound<'_, PyAny>> {
    Ok(pyo3::types::PyMemoryView::from(Bound::new(py, Lender(data))?.as_any())?.into_any())
}

/// Its memory must not be written to meanwhile, which holds for a run's outputs.
pub fn contents(buffer: &PyBuffer<u8>) -> PyResult<&[u8]> {
    if !buffer.is_c_contiguous() {
        return Err(PyValueError::new_err("the buffer is not contiguous"));
    }
    if buffer.len_bytes() == 0 {
        return Ok(&[]);
    }
    // SAFETY: it is contiguous, and its owner keeps it where it is for as long as `buffer` lives.
    Ok(unsafe { std::slice::from_raw_parts(buffer.buf_ptr().cast(), buffer.len_bytes()) })
}

pub fn duplicate(descriptor: i32) -> PyResult<OwnedFd> {
    if descriptor < 0 {
        return Err(PyValueError::new_err("the socket is closed"));
    }
    // SAFETY: the caller's socket stays open during the call, and only a duplicate outlives that.
    Ok(unsafe { BorrowedFd::borrow_raw(descriptor) }.try_clone_to_owned()?)
}
