//! Sends what C libraries print to the log. Some RDMA providers print from a worker, about errors
//! that a guest can cause, and would wait for a full pipe or flood it.
#![allow(unsafe_code)]

use std::ffi::{c_char, c_void};
use std::io;
use std::ptr::null_mut;

use libc::FILE;

/// glibc's `cookie_io_functions_t`.
#[repr(C)]
struct Callbacks {
    read: *mut c_void,
    write: unsafe extern "C" fn(*mut c_void, *const c_char, usize) -> isize,
    seek: *mut c_void,
    close: *mut c_void,
}

unsafe extern "C" {
    static mut stdout: *mut FILE;
    static mut stderr: *mut FILE;
    fn fopencookie(cookie: *mut c_void, mode: *const c_char, callbacks: Callbacks) -> *mut FILE;
}

/// # Safety
///
/// The process must have no other thread, because this assigns C's `stdout` and `stderr`.
pub unsafe fn capture_c_streams() -> io::Result<()> {
    let stream = open_log_stream()?;
    // SAFETY: glibc lets programs assign these, and no other thread uses them. The stream is never
    // closed.
    unsafe { (stdout, stderr) = (stream, stream) };
    Ok(())
}

fn open_log_stream() -> io::Result<*mut FILE> {
    let callbacks = Callbacks {
        read: null_mut(),
        write: log_lines,
        seek: null_mut(),
        close: null_mut(),
    };
    // SAFETY: the mode is a C string, the cookie is never followed, and a callback may be null.
    let stream = unsafe { fopencookie(null_mut(), c"w".as_ptr(), callbacks) };
    // SAFETY: the stream is open and unused, and allocates its own buffer.
    if stream.is_null() || unsafe { libc::setvbuf(stream, null_mut(), libc::_IOLBF, 0) } != 0 {
        return Err(io::Error::last_os_error());
    }
    Ok(stream)
}

unsafe extern "C" fn log_lines(_: *mut c_void, bytes: *const c_char, len: usize) -> isize {
    // SAFETY: glibc passes a buffer that holds `len` bytes.
    let bytes = unsafe { std::slice::from_raw_parts(bytes.cast::<u8>(), len) };
    for line in String::from_utf8_lossy(bytes).lines() {
        log::warn!(target: "libibverbs", "{line}");
    }
    len as isize
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::logging::{QUEUE, set_level};

    #[test]
    fn what_c_prints_is_queued_in_whole_lines_and_throttled() -> io::Result<()> {
        set_level(Some(log::LevelFilter::Warn));
        let stream = open_log_stream()?;
        for part in [c"bad ", c"CQE\n"].repeat(100) {
            // SAFETY: the stream is open, and the part is a C string.
            assert!(unsafe { libc::fputs(part.as_ptr(), stream) } >= 0);
        }
        let mut log = Vec::new();
        QUEUE.write_waiting(&mut log);
        let lines = String::from_utf8_lossy(&log)
            .matches("libibverbs] bad CQE\n")
            .count();
        assert!((10..100).contains(&lines), "{lines}");
        Ok(())
    }
}
