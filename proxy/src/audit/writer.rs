//! Appends records to the log from a thread of its own, in groups.

use std::{
    io::{self, Write},
    path::Path,
    sync::{
        Arc,
        mpsc::{Receiver, SyncSender, sync_channel},
    },
    thread,
    time::{Duration, Instant},
};

use parking_lot::{Condvar, Mutex};
use tokio::sync::oneshot;

use super::{
    chain::Head,
    disk::{Disk, last_head, take_fragment},
    files,
    record::{Event, Record},
};

const LONGEST_DELAY: Duration = Duration::from_millis(100);

/// Written without that delay, so that the buffers stay small enough for the processor's cache.
const FULL_GROUP: usize = 128 << 10;
/// Past these the disk is not keeping up, which counts as failing.
const LARGEST_BACKLOG: usize = 32 << 20;
const LONGEST_STALL: Duration = Duration::from_secs(2);
const LONGEST_SYNC: Duration = Duration::from_secs(10);
const DISK: usize = 0;
const STDOUT: usize = 1;

#[derive(Debug, thiserror::Error)]
#[error(
    "the gate can't write its audit log, so it refuses calls; its disk is full or slow, or the reader of --audit-stdout has stalled"
)]
pub struct Unwritable;

impl From<Unwritable> for crate::wire::RpcError {
    fn from(unwritable: Unwritable) -> Self {
        Self::new(crate::wire::code::INTERNAL_ERROR, unwritable.to_string())
    }
}

#[derive(Clone, Copy, PartialEq)]
pub struct Options {
    /// A file is rotated once it has this many bytes.
    pub file_size: u64,
    pub copies_to_stdout: bool,
}

struct Queue {
    head: Head,
    lines: Vec<u8>,
    /// Told once the lines above are on disk, and dropped if that fails.
    waiting: Vec<oneshot::Sender<()>>,
    failing: bool,
    /// When the write that is under way began, for the disk and for standard output.
    busy_since: [Option<Instant>; 2],
    closed: bool,
}

struct Shared {
    queue: Mutex<Queue>,
    wake: Condvar,
}

pub struct Writer(Arc<Shared>);

impl Writer {
    pub fn start(folder: &Path, options: Options) -> io::Result<Self> {
        let fragment = take_fragment(&files::current(folder))?;
        let head = last_head(folder)?;
        let queue = Queue {
            head,
            busy_since: [None; 2],
            lines: Vec::new(),
            waiting: Vec::new(),
            failing: false,
            closed: false,
        };
        let writer = Self(Arc::new(Shared { queue: Mutex::new(queue), wake: Condvar::new() }));
        if !fragment.is_empty() {
            let words = format!("a crash left this unfinished line: {}", String::from_utf8_lossy(&fragment));
            let _ = writer.append(&Record::new(Event::Repair, None, None).because(&*words));
        }
        let (shared, disk, mut copier) = (writer.0.clone(), Disk::open(folder, options.file_size)?, None);
        if options.copies_to_stdout {
            let (shared, (sender, batches)) = (shared.clone(), sync_channel(1024));
            thread::Builder::new().name("audit copy".into()).spawn(move || shared.copy_to_stdout(batches))?;
            copier = Some(sender);
        }
        thread::Builder::new()
            .name("audit".into())
            .spawn(move || shared.write_to_disk(disk, head.seq, copier))?;
        Ok(writer)
    }

    /// Queues a record and returns its number. While the disk fails, it waits in memory.
    pub fn append(&self, record: &Record<'_>) -> Result<u64, Unwritable> {
        let queue = &mut *self.0.queue.lock();
        let start = queue.lines.len();
        if start > LARGEST_BACKLOG {
            return Err(Unwritable);
        }
        record.write_open(&mut queue.lines);
        queue.head.seal(&mut queue.lines, start);
        if start == 0 || (start..queue.lines.len()).contains(&(FULL_GROUP - 1)) {
            self.0.wake.notify_one();
        }
        Ok(queue.head.seq)
    }

    pub fn check(&self) -> Result<(), Unwritable> {
        let queue = self.0.queue.lock();
        let is_stalled = queue.busy_since.iter().flatten().any(|since| since.elapsed() > LONGEST_STALL);
        if queue.failing || is_stalled { Err(Unwritable) } else { Ok(()) }
    }

    pub fn head(&self) -> Head {
        self.0.queue.lock().head
    }

    /// Waits until all that was queued is on disk.
    pub async fn sync(&self) -> Result<(), Unwritable> {
        let (done, synced) = oneshot::channel();
        self.0.queue.lock().waiting.push(done);
        self.0.wake.notify_one();
        tokio::time::timeout(LONGEST_SYNC, synced).await.map_err(|_| Unwritable)?.map_err(|_| Unwritable)
    }
}

impl Drop for Writer {
    fn drop(&mut self) {
        self.0.queue.lock().closed = true;
        self.0.wake.notify_one();
    }
}

/// Records that are in the file, and those who wait for them.
type Batch = (Vec<u8>, Vec<oneshot::Sender<()>>);

impl Shared {
    fn write_to_disk(&self, mut disk: Disk, mut last_in_file: u64, copier: Option<SyncSender<Batch>>) {
        // After a failure, what is left of these is tried again.
        let (mut lines, mut written, mut last_seq) = (Vec::new(), 0, 0);
        loop {
            let mut queue = self.queue.lock();
            let is_unhurried = |queue: &mut Queue| queue.waiting.is_empty() && !queue.closed;
            let is_retry = !lines.is_empty();
            if !is_retry && disk.unsynced_since.is_none() {
                self.wake.wait_while(&mut queue, |queue| queue.lines.is_empty() && is_unhurried(queue));
            }
            self.wake.wait_while_for(
                &mut queue,
                |queue| is_unhurried(queue) && (is_retry || queue.lines.len() < FULL_GROUP),
                LONGEST_DELAY,
            );
            if !is_retry {
                std::mem::swap(&mut lines, &mut queue.lines);
                last_seq = queue.head.seq;
            }
            // Those who wait want what is still in the queue, too.
            let waiting = Some(std::mem::take(&mut queue.waiting)).filter(|_| !is_retry).unwrap_or_default();
            let closed = queue.closed;
            queue.busy_since[DISK] = Some(Instant::now());
            drop(queue);

            let outcome = if written == 0 && !lines.is_empty() { disk.prepare(last_in_file) } else { Ok(()) }
                .and_then(|()| disk.write(&lines, &mut written))
                .and_then(|()| disk.sync(!waiting.is_empty() || closed));
            if outcome.is_ok() {
                match &copier {
                    Some(copier) => drop(copier.send((std::mem::take(&mut lines), waiting))),
                    None => release(waiting),
                }
                lines.clear();
                (written, last_in_file) = (0, last_seq);
            }
            let mut queue = self.queue.lock();
            queue.busy_since[DISK] = None;
            let was_failing = std::mem::replace(&mut queue.failing, outcome.is_err());
            drop(queue);
            match outcome {
                Ok(()) if was_failing => tracing::warn!("the audit log can be written again"),
                Err(error) if !was_failing => {
                    tracing::error!("the audit log can't be written, so calls are refused: {error}")
                }
                _ => {}
            }
            if closed {
                return;
            }
        }
    }

    /// On a thread of its own, so that a reader that stalls keeps nothing from the disk.
    fn copy_to_stdout(&self, batches: Receiver<Batch>) {
        for (lines, waiting) in batches {
            self.queue.lock().busy_since[STDOUT] = Some(Instant::now());
            if let Err(error) = io::stdout().write_all(&lines) {
                // It stays busy for good.
                return tracing::error!(
                    "standard output takes no more audit records, so calls are refused; restart the gate: {error}"
                );
            }
            self.queue.lock().busy_since[STDOUT] = None;
            release(waiting);
        }
    }
}

fn release(waiting: Vec<oneshot::Sender<()>>) {
    waiting.into_iter().for_each(|done| done.send(()).unwrap_or_default());
}
