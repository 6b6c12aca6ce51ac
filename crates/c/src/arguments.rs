//! Checking what a C program passes. Each function takes the argument's name for its error.

use std::ffi::{CStr, c_char};
use std::time::Duration;

use crate::errors::{Outcome, ferrywire_status, guard, invalid};

#[inline]
pub(crate) fn required<T>(argument: Option<T>, name: &str) -> Outcome<T> {
    argument.ok_or_else(|| invalid(format!("`{name}` is NULL")))
}

/// # Safety
/// It is null or a C string.
pub(crate) unsafe fn optional_text<'a>(
    text: *const c_char,
    name: &str,
) -> Outcome<Option<&'a str>> {
    // SAFETY: the caller's contract.
    let text = (!text.is_null()).then(|| unsafe { CStr::from_ptr(text) }.to_str());
    text.transpose().map_err(|_| invalid(format!("`{name}` is not UTF-8")))
}

/// # Safety
/// As for [`optional_text`].
pub(crate) unsafe fn text<'a>(text: *const c_char, name: &str) -> Outcome<&'a str> {
    // SAFETY: the caller's contract.
    required(unsafe { optional_text(text, name) }?, name)
}

/// # Safety
/// It is null, or has `count` items.
#[inline]
pub(crate) unsafe fn array<'a, T>(first: *const T, count: usize, name: &str) -> Outcome<&'a [T]> {
    if count == 0 {
        return Ok(&[]);
    }
    required((!first.is_null()).then_some(()), name)?;
    if !first.is_aligned() || count > isize::MAX as usize / size_of::<T>() {
        return Err(invalid(format!("`{name}` cannot be an array of {count} at {first:p}")));
    }
    // SAFETY: the caller's contract, and the checks above.
    Ok(unsafe { std::slice::from_raw_parts(first, count) })
}

/// `None` is no limit.
#[inline]
pub(crate) fn limit(timeout: f64) -> Outcome<Option<Duration>> {
    if timeout >= 0.0 {
        Ok(Duration::try_from_secs_f64(timeout).ok())
    } else if timeout == crate::engine::FERRYWIRE_FOREVER {
        Ok(None)
    } else {
        Err(invalid(format!("a timeout is 0 or more seconds, or FERRYWIRE_FOREVER, not {timeout}")))
    }
}

/// Runs a call that makes a handle. It does nothing if the handle has nowhere to go.
///
/// # Safety
/// `result` is null or writable.
#[inline]
pub(crate) unsafe fn make<T>(
    result: *mut *mut T,
    body: impl FnOnce() -> Outcome<T>,
) -> ferrywire_status {
    guard(|| {
        let result = required(std::ptr::NonNull::new(result), "result")?;
        // SAFETY: the caller's contract.
        let store = |handle| unsafe { result.write(handle) };
        store(std::ptr::null_mut());
        store(Box::into_raw(Box::new(body()?)));
        Ok(())
    })
}

/// Gives a value to a caller that may not want it.
///
/// # Safety
/// `place` is null or writable.
#[inline]
pub(crate) unsafe fn offer<T>(place: *mut T, value: T) {
    if !place.is_null() {
        // SAFETY: the caller's contract.
        unsafe { place.write(value) }
    }
}
