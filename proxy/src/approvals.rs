//! Calls that wait for the operator. Nothing here outlives the gate, so a restart answers no to all.

use std::sync::{Arc, Weak};

use breakgate_policy::{Class, Refused, ToolCall, Verdict};
use parking_lot::Mutex;
use tokio::sync::oneshot;

use crate::{
    audit::Audit,
    clock::{self, HOUR, MINUTE, Seconds},
    control::Pending,
    mcp::RequestKey,
    secret::random,
    store::Agent,
    text::printable,
    upstream::Upstream,
};

/// How long a request waits for its answer, and an answer for the retry that collects it.
pub const LIFETIME: Seconds = 2 * MINUTE;
const LONGEST_ALLOWANCE: Seconds = HOUR;
const MOST_PER_AGENT: usize = 8;
/// So that the operator is always shown all of them.
const LARGEST_ARGUMENTS: usize = 64 << 10;

pub struct Approvals {
    audit: Arc<Audit>,
    requests: Mutex<Vec<Request>>,
    allowances: Mutex<Vec<Allowance>>,
}

struct Request {
    shown: Pending,
    agent: Arc<Agent>,
    upstream: Weak<Upstream>,
    call: ToolCall,
    /// Its number in the audit log.
    record: u64,
    /// When it was asked, or else answered.
    since: Seconds,
    answer: Option<bool>,
    waiter: Option<oneshot::Sender<bool>>,
    /// The request that left it for a retry, which can still be cancelled.
    left_by: Option<RequestKey>,
}

struct Allowance {
    agent: String,
    upstream: Weak<Upstream>,
    tool: String,
    class: Class,
    since: Seconds,
    span: Seconds,
}

/// A caller's place in the queue. Dropping it withdraws the request, unless it was left for a retry.
pub struct Ticket<'a> {
    approvals: &'a Approvals,
    id: Option<String>,
    pub answer: oneshot::Receiver<bool>,
}

/// By the wall clock, which also runs while a VM is suspended. One that has gone back ends the span.
fn is_within(since: Seconds, span: Seconds) -> bool {
    (0..span).contains(&(clock::now() - since))
}

impl Request {
    fn has_waiter(&self) -> bool {
        self.waiter.as_ref().is_some_and(|waiter| !waiter.is_closed())
    }
}

impl Approvals {
    pub fn new(audit: Arc<Audit>) -> Self {
        Self { audit, requests: Mutex::default(), allowances: Mutex::default() }
    }

    /// Whether the operator has allowed this tool to this agent for a while.
    pub fn allows(&self, agent: &Agent, upstream: &Arc<Upstream>, asked: &Refused) -> bool {
        self.allowances.lock().iter().any(|allowance| {
            (allowance.agent == agent.id && allowance.upstream.as_ptr() == Arc::as_ptr(upstream))
                && (allowance.tool == asked.call.name() && asked.class <= allowance.class)
                && is_within(allowance.since, allowance.span)
        })
    }

    /// Queues a call, or takes the place of the same call from before. The error is for the agent.
    pub fn ask(
        &self,
        agent: &Arc<Agent>,
        upstream: &Arc<Upstream>,
        behind_gate: Option<&str>,
        asked: Refused,
    ) -> Result<Ticket<'_>, String> {
        self.drop_lapsed(|_| true);
        let ((waiter, answer), mut requests, view) =
            (oneshot::channel(), self.requests.lock(), upstream.view());
        let place = behind_gate.map_or(view.label(), |inner| format!("{}/{inner}", view.name()));
        let earlier = requests.iter().position(|request| {
            (request.agent.id == agent.id && request.upstream.as_ptr() == Arc::as_ptr(upstream))
                && request.shown.upstream == place
                && (request.call == asked.call && request.shown.class == asked.class && !request.has_waiter())
        });
        if let Some(index) = earlier {
            let id = requests[index].shown.id.clone();
            match requests[index].answer {
                Some(answer) => _ = (requests.remove(index), waiter.send(answer)),
                None => (requests[index].waiter, requests[index].left_by) = (Some(waiter), None),
            }
            return Ok(Ticket { approvals: self, id: Some(id), answer });
        }
        let arguments = asked.call.arguments().to_string();
        let refusal = if arguments.len() > LARGEST_ARGUMENTS {
            Some(format!(
                "A call that needs approval can have {LARGEST_ARGUMENTS} bytes of arguments. Split it up."
            ))
        } else {
            let is_full = requests.iter().filter(|request| request.agent.account == agent.account).count()
                >= MOST_PER_AGENT;
            is_full.then(|| {
                format!("{MOST_PER_AGENT} of your calls wait for the operator already. Wait for those.")
            })
        };
        if let Some(refusal) = refusal {
            self.audit.refused(agent, Some(view.name()), &asked, &refusal);
            return Err(refusal);
        }
        let record = self.audit.held(agent, view.name(), &asked).map_err(|error| error.to_string())?;
        let (id, now) = (hex::encode(random::<4>()), clock::now());
        let (tool, class) = (asked.call.name().to_owned(), asked.class);
        tracing::warn!(
            "{} waits with a {class} call of {}; run: breakgate approve {id}",
            agent.name,
            printable(&tool)
        );
        requests.push(Request {
            shown: Pending {
                id: id.clone(),
                agent: agent.name.clone(),
                role: agent.role.clone(),
                upstream: place,
                rule: asked.rule.to_string(),
                lapses_at: now + LIFETIME,
                tool,
                class,
                arguments,
            },
            agent: agent.clone(),
            upstream: Arc::downgrade(upstream),
            call: asked.call,
            record,
            since: now,
            answer: None,
            waiter: Some(waiter),
            left_by: None,
        });
        Ok(Ticket { approvals: self, id: Some(id), answer })
    }

    pub fn pending(&self) -> Vec<Pending> {
        self.drop_lapsed(|_| true);
        let requests = self.requests.lock();
        requests
            .iter()
            .filter(|request| request.answer.is_none())
            .map(|request| request.shown.clone())
            .collect()
    }

    /// The operator's answer. With `allow_for`, the agent's next calls of the tool are not asked about.
    pub fn answer(&self, id: &str, is_yes: bool, allow_for: Option<Seconds>) -> Result<(), String> {
        self.drop_lapsed(|_| true);
        let mut requests = self.requests.lock();
        let index = requests.iter().position(|request| request.shown.id == id && request.answer.is_none());
        let index =
            index.ok_or("that call no longer waits: it was answered or cancelled, or it has lapsed")?;
        let (request, now) = (&mut requests[index], clock::now());
        let mut words = format!("the operator {} it", if is_yes { "approved" } else { "denied" });
        if let Some(span) = allow_for.filter(|_| is_yes) {
            let class = request.shown.class;
            if class >= Class::Host {
                return Err(format!("a {class} call can only be approved by itself; leave out --for"));
            }
            if span > LONGEST_ALLOWANCE {
                return Err("a tool can be allowed for an hour at most; for longer, change the role".into());
            }
            words += &format!(", and allowed the tool for {}", clock::roughly(span));
            let (agent, upstream, tool) =
                (request.agent.id.clone(), request.upstream.clone(), request.shown.tool.clone());
            self.allowances.lock().push(Allowance { agent, upstream, tool, class, since: now, span });
        }
        self.record(request, if is_yes { Verdict::Allow } else { Verdict::Deny }, &words);
        (request.answer, request.since) = (Some(is_yes), now);
        if request.waiter.take().is_some_and(|waiter| waiter.send(is_yes).is_ok()) {
            requests.remove(index);
        }
        Ok(())
    }

    /// Drops calls that wait for a retry, by their agent and the request that left them.
    pub fn withdraw(&self, is_meant: impl Fn(&str, &RequestKey) -> bool, words: &str) {
        let is_meant = |request: &mut Request| {
            request.left_by.as_ref().is_some_and(|key| is_meant(&request.agent.id, key))
        };
        self.requests
            .lock()
            .extract_if(.., is_meant)
            .for_each(|request| self.record(&request, Verdict::Deny, words));
    }

    pub fn drop_lapsed(&self, is_enrolled: impl Fn(&str) -> bool) {
        self.allowances.lock().retain(|allowance| is_within(allowance.since, allowance.span));
        self.requests.lock().retain(|request| {
            let words = match request.answer {
                _ if !is_enrolled(&request.agent.id) => "the agent's access ended",
                _ if is_within(request.since, LIFETIME) => return true,
                None => "it lapsed without an answer",
                Some(true) => "the approval lapsed unused",
                Some(false) => return false,
            };
            self.record(request, Verdict::Deny, words);
            false
        });
    }

    fn record(&self, request: &Request, verdict: Verdict, words: &str) {
        self.audit.answered(&request.agent, request.record, verdict, words);
    }
}

impl Ticket<'_> {
    pub fn leave_for_retry(mut self, key: RequestKey) {
        let id = self.id.take();
        if let Some(request) =
            self.approvals.requests.lock().iter_mut().find(|request| Some(&request.shown.id) == id.as_ref())
        {
            request.left_by = Some(key);
        }
    }
}

impl Drop for Ticket<'_> {
    fn drop(&mut self) {
        let is_ours = |request: &mut Request| Some(&request.shown.id) == self.id.as_ref();
        for request in self.approvals.requests.lock().extract_if(.., is_ours) {
            self.approvals.record(
                &request,
                Verdict::Deny,
                "it ended by a cancellation, a voided token or the gate's stop",
            );
        }
    }
}
