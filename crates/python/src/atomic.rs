//! Atomics and signals, from Python's arguments.

use ferrywire::{Atomic, AtomicOp, Then};
use pyo3::prelude::*;

use crate::errors::invalid;
use crate::integers::integer;
use crate::region::RemoteRegion;

/// `width` is in bytes. A negative operand is taken in two's complement.
pub fn parse(
    op: &str,
    value: Option<i128>,
    expected: Option<i128>,
    width: i64,
) -> PyResult<Atomic> {
    let of_width = match width {
        4 => Atomic::u32,
        8 => Atomic::u64,
        _ => return Err(invalid(format!("width is 4 or 8 bytes, not {width}"))),
    };
    let bits = width * 8;
    let operand = |number: Option<i128>, what: &str| match number {
        None => Err(invalid(format!("{op:?} needs the argument {what}"))),
        Some(number) if (-(1 << (bits - 1))..1 << bits).contains(&number) => Ok(number as u64),
        Some(number) => Err(invalid(format!("{what} does not fit in {bits} bits: {number}"))),
    };
    if expected.is_some() && op != "compare_swap" {
        return Err(invalid(format!("expected is for \"compare_swap\", not for {op:?}")));
    }
    Ok(of_width(match op {
        "load" if value.is_some() => return Err(invalid("\"load\" takes no value")),
        "load" => AtomicOp::Load,
        "swap" => AtomicOp::Swap(operand(value, "value")?),
        "add" => AtomicOp::Add(operand(value, "value")?),
        "and" => AtomicOp::And(operand(value, "value")?),
        "or" => AtomicOp::Or(operand(value, "value")?),
        "xor" => AtomicOp::Xor(operand(value, "value")?),
        "compare_swap" => AtomicOp::CompareSwap {
            expected: operand(expected, "expected")?,
            new: operand(value, "value")?,
        },
        _ => {
            let known = "load, swap, add, and, or, xor or compare_swap";
            return Err(invalid(format!("op is {known}, not {op:?}")));
        }
    }))
}

/// An atomic to apply behind a transfer's data: pass it as `signal=`, any number of times.
///
/// The arguments are those of `Peer.atomic`. The owner reads the word with `Region.load`.
#[pyclass(frozen, module = "ferrywire")]
pub struct Signal {
    remote: ferrywire::RemoteRegion,
    offset: u64,
    atomic: Atomic,
}

impl Signal {
    pub fn then(&self) -> Then<'_> {
        Then::signal(&self.remote, self.offset, self.atomic)
    }
}

#[pymethods]
impl Signal {
    #[new]
    #[pyo3(signature = (remote, offset, op, value=None, *, expected=None, width=8))]
    fn new(
        remote: &RemoteRegion,
        offset: &Bound<'_, PyAny>,
        op: &str,
        value: Option<i128>,
        expected: Option<i128>,
        width: i64,
    ) -> PyResult<Self> {
        Ok(Self {
            remote: remote.0.clone(),
            offset: integer(offset, "offset")?,
            atomic: parse(op, value, expected, width)?,
        })
    }
}
