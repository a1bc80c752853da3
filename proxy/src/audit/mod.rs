//! The audit log: a line of JSON for every decision.

mod chain;
mod disk;
mod entry;
mod files;
mod metrics;
mod record;
mod writer;

use std::{
    num::NonZeroU32,
    sync::{
        Arc, LazyLock,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::{Duration, Instant, SystemTime},
};

use anyhow::{Context, Result};
use breakgate_policy::{Class, Json, Permit, Refused, Verdict};
pub use chain::Head;
pub use entry::Entry;
pub use files::Lines;
use governor::{DefaultDirectRateLimiter, Quota, RateLimiter};
use memchr::memmem::Finder;
pub use metrics::Metrics;
pub use record::Event;
use record::Record;
use writer::Writer;
pub use writer::{Options, Unwritable};

use crate::{
    home::Home,
    identity::{Refusal, Rejected},
    listener::Peer,
    protocol::Shallow,
    store::{Act, Agent},
    text::printable,
    upstream::Failure,
    wire::Outcome,
};

/// Anyone can cause a refusal, so only so many a minute are written. The rest are counted.
const STRANGERS_PER_MINUTE: NonZeroU32 = NonZeroU32::new(120).expect("not zero");
/// After this many, one a minute: under a megabyte a day.
const STRANGERS_AT_ONCE: NonZeroU32 = NonZeroU32::new(2000).expect("not zero");

pub struct Audit {
    writer: Writer,
    pub metrics: Option<Arc<Metrics>>,
    strangers: DefaultDirectRateLimiter,
    strangers_by_day: DefaultDirectRateLimiter,
    left_out: AtomicU64,
}

/// A permit whose call is in the log. An upstream takes no other.
pub struct Recorded(Permit, u64);

impl Recorded {
    pub fn permit(&self) -> &Permit {
        &self.0
    }
}

/// A call under way. Its result is recorded when this is dropped, so a cancelled one has a result too.
pub struct Running<'a> {
    audit: &'a Audit,
    record: Record<'a>,
    since: Instant,
}

impl Running<'_> {
    pub fn ends_with(mut self, outcome: &Result<Outcome, Failure>) {
        let (word, bytes) = match outcome {
            Ok(Ok(result)) => (if is_tool_error(result) { "tool_error" } else { "ok" }, result.len()),
            Ok(Err(error)) => ("error", error.message.len()),
            Err(Failure::Lost(_)) => ("lost", 0),
            Err(_) => ("failed", 0),
        };
        (self.record.outcome, self.record.bytes) = (Some(word), Some(bytes));
    }
}

impl Drop for Running<'_> {
    fn drop(&mut self) {
        self.record.time = SystemTime::now();
        self.record.ms = Some(self.since.elapsed().as_micros() as f64 / 1000.0);
        self.audit.note(&self.record);
    }
}

/// Parses the result only if it looks like one.
fn is_tool_error(result: &bytes::Bytes) -> bool {
    const KEY: &[u8] = b"\"isError\"";
    static FINDER: LazyLock<Finder<'_>> = LazyLock::new(|| Finder::new(KEY));
    let is_true =
        |at: usize| result[at + KEY.len()..].iter().find(|byte| byte.is_ascii_alphabetic()) == Some(&b't');
    FINDER.find_iter(result).any(is_true)
        && Shallow::parse(result)
            .is_some_and(|members| members.raw("isError").is_some_and(|value| value.starts_with(b"t")))
}

impl Audit {
    pub fn open(home: &Home, options: Options, has_metrics: bool) -> Result<Self> {
        let folder = home.gate_dir()?;
        let writer = Writer::start(&folder, options)
            .with_context(|| format!("the audit log in {} can't be opened", folder.display()))?;
        Ok(Self {
            writer,
            metrics: has_metrics.then(|| Arc::new(Metrics::new())),
            strangers: RateLimiter::direct(Quota::per_minute(STRANGERS_PER_MINUTE)),
            strangers_by_day: RateLimiter::direct(
                Quota::per_minute(NonZeroU32::MIN).allow_burst(STRANGERS_AT_ONCE),
            ),
            left_out: 0.into(),
        })
    }

    /// Records a call that is about to be made, by an agent or else by the gate. An unsafe one is on
    /// disk when this returns.
    pub async fn permitted(
        &self,
        agent: Option<&Agent>,
        upstream: &str,
        permit: Permit,
    ) -> Result<Recorded, Unwritable> {
        let mut record = Record::new(Event::Call, agent, Verdict::Allow)
            .about(permit.call().name(), permit.call().arguments());
        (record.upstream, record.class, record.rule) =
            (Some(upstream), Some(permit.class()), Some(permit.rule()));
        let number = self.require(&record)?;
        let recorded = Recorded(permit, number);
        if recorded.0.class().is_unsafe() {
            // If this fails or is cancelled, the record above must not stand as a call that ran.
            let mut unsent = self.running(agent, &recorded);
            unsent.record.outcome = Some("not_sent");
            self.writer.sync().await?;
            std::mem::forget(unsent);
        }
        Ok(recorded)
    }

    pub fn running<'a>(&'a self, agent: Option<&'a Agent>, call: &Recorded) -> Running<'a> {
        let mut record = Record::new(Event::Result, None, None);
        (record.agent, record.call, record.outcome) =
            (agent.map(|agent| agent.name.as_str()), Some(call.1), Some("cancelled"));
        Running { audit: self, record, since: Instant::now() }
    }

    /// Records a call that now waits for the operator, and returns its number.
    pub fn held(&self, agent: &Agent, upstream: &str, asked: &Refused) -> Result<u64, Unwritable> {
        self.require(&Self::judged(agent, Some(upstream), asked, Verdict::Ask))
    }

    pub fn answered(&self, agent: &Agent, call: u64, verdict: Verdict, words: &str) {
        let mut record = Record::new(Event::Approval, Some(agent), verdict).because(words);
        record.call = Some(call);
        self.note(&record);
    }

    pub fn act(&self, act: &Act) -> Result<u64, Unwritable> {
        let mut record = Record::new(act.event, None, None).because(&*act.words);
        (record.agent, record.time) =
            (act.agent.as_deref(), SystemTime::UNIX_EPOCH + Duration::from_secs(act.time.unsigned_abs()));
        self.require(&record)
    }

    pub fn policy(&self, words: &str) {
        self.note(&Record::new(Event::Policy, None, None).because(words));
    }

    pub fn refused(&self, agent: &Agent, upstream: Option<&str>, refused: &Refused, reason: &str) {
        self.note(&Self::judged(agent, upstream, refused, Verdict::Deny).because(reason));
    }

    fn judged<'a>(
        agent: &'a Agent,
        upstream: Option<&'a str>,
        refused: &'a Refused,
        verdict: Verdict,
    ) -> Record<'a> {
        let mut record = Record::new(Event::Call, Some(agent), verdict)
            .about(refused.call.name(), refused.call.arguments());
        (record.upstream, record.class, record.rule) = (upstream, Some(refused.class), Some(&*refused.rule));
        record
    }

    /// Records a request that is no tool call, or a call that was stopped before policy saw it.
    pub fn asked(
        &self,
        event: Event,
        agent: &Agent,
        name: &str,
        params: &Json,
        outcome: Result<&str, &str>,
    ) -> Result<(), Unwritable> {
        let decision = if outcome.is_ok() { Verdict::Allow } else { Verdict::Deny };
        let mut record = Record::new(event, Some(agent), decision).about(name, params).because(outcome.err());
        record.upstream = outcome.ok();
        record.class = outcome.is_ok().then_some(Class::Read);
        self.require(&record).map(drop)
    }

    pub fn admitted(&self, event: Event, agent: &Agent, peer: Peer, note: Option<&str>) {
        let mut record = Record::new(event, Some(agent), Verdict::Allow).because(note);
        record.peer = Some(peer.to_string());
        self.note(&record);
    }

    /// Records that an agent's grant or tokens have ended, by its own doing or a thief's.
    pub fn ended(&self, agent: &Agent, peer: Peer, reason: &str) {
        let mut record = Record::new(Event::Revoke, Some(agent), Verdict::Deny).because(reason);
        record.peer = Some(peer.to_string());
        self.note(&record);
    }

    pub fn rejected(&self, event: Event, rejected: &Rejected, peer: Peer) {
        if rejected.refusal != Refusal::NonceNeeded {
            self.turned_away(event, rejected.agent.as_deref(), &rejected.refusal.to_string(), peer);
        }
    }

    /// Records a refusal of someone who has proved nothing, though they may hold an agent's old token.
    pub fn turned_away(&self, event: Event, agent: Option<&Agent>, reason: &str, peer: Peer) {
        if self.strangers.check().is_err() || self.strangers_by_day.check().is_err() {
            self.left_out.fetch_add(1, Relaxed);
            return;
        }
        let whose = agent.map(|agent| format!(" with the credentials of {}", agent.name)).unwrap_or_default();
        tracing::info!("at the {} step, refused {peer}{whose}: {}", event.step(), printable(reason));
        let mut record = Record::new(event, agent, Verdict::Deny).because(crate::text::cut(reason, 512));
        record.peer = Some(peer.to_string());
        record.left_out = Some(self.left_out.swap(0, Relaxed)).filter(|count| *count > 0);
        self.note(&record);
    }

    /// Records a message from an agent that could not be parsed.
    pub fn malformed(&self, agent: &Agent, reason: &str) {
        self.note(&Record::new(Event::Request, Some(agent), Verdict::Deny).because(reason));
    }

    /// For what needs no undoing if the log is failing, which the writer has reported.
    fn note(&self, record: &Record<'_>) {
        let _ = self.append(record);
    }

    /// For what must not happen unless it is recorded.
    fn require(&self, record: &Record<'_>) -> Result<u64, Unwritable> {
        self.check()?;
        self.append(record)
    }

    fn append(&self, record: &Record<'_>) -> Result<u64, Unwritable> {
        self.metrics.iter().for_each(|metrics| metrics.count(record));
        self.writer.append(record)
    }

    pub fn check(&self) -> Result<(), Unwritable> {
        self.writer.check()
    }

    pub fn head(&self) -> Head {
        self.writer.head()
    }

    pub async fn flush(&self) -> Result<(), Unwritable> {
        self.writer.sync().await
    }
}
