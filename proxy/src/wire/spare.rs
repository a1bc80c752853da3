//! Buffers for large replies, used again. The allocator gives each a new place, and keeps the old ones for a while,
//! which doubles the memory of a run of them.

use bytes::Bytes;
use parking_lot::Mutex;

const LARGE: usize = 256 << 10;
const MOST_KEPT: usize = 32 << 20;

static SPARE: Mutex<Vec<Vec<u8>>> = Mutex::new(Vec::new());

struct Lent(Vec<u8>);

/// Empty, with room for that much.
pub fn take(size: usize) -> Vec<u8> {
    if size < LARGE {
        return Vec::with_capacity(size);
    }
    let mut buffer = SPARE.lock().pop().filter(|spare| spare.capacity() <= 2 * size).unwrap_or_default();
    // Rounded up, so that the next reply of about this size fits.
    buffer.reserve_exact(size.next_multiple_of(LARGE / 4));
    buffer
}

/// It becomes a spare once the last of these bytes has been sent.
pub fn lend(buffer: Vec<u8>) -> Bytes {
    if buffer.capacity() < LARGE { buffer.into() } else { Bytes::from_owner(Lent(buffer)) }
}

pub fn release_spare_buffers() {
    SPARE.lock().clear();
}

impl AsRef<[u8]> for Lent {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

impl Drop for Lent {
    fn drop(&mut self) {
        let mut spare = SPARE.lock();
        if spare.iter().chain([&self.0]).map(Vec::capacity).sum::<usize>() <= MOST_KEPT {
            self.0.clear();
            spare.push(std::mem::take(&mut self.0));
        }
    }
}
