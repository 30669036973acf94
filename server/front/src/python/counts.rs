//! `fields`, for Python.

use super::buffers::politely;
use crate::fields::{Counts, Inner, Schema};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::PyDict;

#[pyclass(frozen)]
pub struct PartCounter(Schema);

#[pymethods]
impl PartCounter {
    #[new]
    fn new(to_follow: &Bound<'_, PyDict>) -> PyResult<Self> {
        let fields = to_follow.iter().map(|(number, inner)| {
            let inner = match inner.cast::<PyDict>() {
                Ok(fields) => Inner::Message(Self::new(fields)?.0),
                Err(_) if inner.eq("shape")? => Inner::Shape,
                Err(_) => Inner::Integers,
            };
            Ok((number.extract()?, inner))
        });
        fields.collect::<PyResult<_>>().map(Self)
    }

    fn __call__(
        &self,
        py: Python<'_>,
        message: &[u8],
        most_fields: usize,
    ) -> PyResult<Option<(usize, usize)>> {
        let mut counts = Counts::default();
        // Only a long count is worth the wait to get the GIL back.
        politely(py, message.len().min(most_fields), || counts.add(&self.0, message, most_fields))
            .map_err(|_| PyValueError::new_err("it is not a protobuf message"))?;
        Ok((counts.fields <= most_fields).then_some((counts.integer_bytes, counts.integers)))
    }
}
