//! The arguments that choose some layers and heads of each page.

use std::ops::Bound as Limit;

use ferrywire::PagePart;
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::{PyRange, PySlice};

use crate::errors::{invalid, type_name};
use crate::integers::integer;

type Argument<'a, 'py> = Option<&'a Bound<'py, PyAny>>;

pub fn page_part(
    [layers, remote_layers, heads, remote_heads]: [Argument; 4],
    head_axis: Option<isize>,
) -> PyResult<PagePart> {
    let mut part = PagePart::whole().layers(span(layers, "layers")?);
    if remote_layers.is_some() {
        part = part.remote_layers(span(remote_layers, "remote_layers")?);
    }
    match head_axis {
        Some(axis) => {
            Ok(part.heads(axis, span(heads, "heads")?, span(remote_heads, "remote_heads")?))
        }
        None if heads.is_none() && remote_heads.is_none() => Ok(part),
        None => {
            Err(invalid("heads need head_axis: the dimension of the local layers that they index"))
        }
    }
}

/// A `range` or a `slice`. `None` is all.
fn span(argument: Argument, what: &str) -> PyResult<(Limit<u64>, Limit<u64>)> {
    let Some(argument) = argument else { return Ok((Limit::Unbounded, Limit::Unbounded)) };
    if !(argument.is_instance_of::<PyRange>() || argument.is_instance_of::<PySlice>()) {
        let message = format!("{what} is a range or a slice, not {}", type_name(argument));
        return Err(PyTypeError::new_err(message));
    }
    let field = |name: &str| {
        let value = argument.getattr(name)?;
        (!value.is_none()).then(|| integer(&value, &format!("{what}.{name}"))).transpose()
    };
    if let Some(step) = field("step")?.filter(|&step| step != 1) {
        return Err(invalid(format!("{what} has a step of {step}, and only 1 is taken")));
    }
    let start = field("start")?.map_or(Limit::Unbounded, Limit::Included);
    Ok((start, field("stop")?.map_or(Limit::Unbounded, Limit::Excluded)))
}
