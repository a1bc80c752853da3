//! One line of the audit log.

use std::{io::Write, time::SystemTime};

use breakgate_policy::{Class, Json, Verdict};
use serde::{Deserialize, Serialize};

use crate::{
    secret::sha256,
    store::Agent,
    text::{cut, printable},
};

const FORMAT_VERSION: u32 = 1;
const LONGEST_ARGUMENTS: usize = 4096;
const LONGEST_REASON: usize = 4096;
const LONGEST_NAME: usize = 256;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::IntoStaticStr)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Event {
    /// A tool call.
    Call,
    /// How a call that was forwarded ended.
    Result,
    /// What became of a call that waited for the operator.
    Approval,
    /// A resource, prompt, completion or subscription.
    Read,
    /// A request that was turned away before it was judged.
    Request,
    /// A TLS handshake.
    Connect,
    Enrol,
    SignIn,
    Token,
    Revoke,
    /// The operator gave or extended access.
    Grant,
    /// The operator replaced the gate's keys.
    Keys,
    Policy,
    Pause,
    /// A line that a crash cut short was taken out, and is quoted.
    Repair,
}

impl Event {
    /// The step of making a connection at which this happens.
    pub fn step(self) -> &'static str {
        match self {
            Event::Connect => "TLS",
            Event::Enrol => "registration",
            Event::SignIn => "sign-in",
            Event::Token | Event::Revoke => "token",
            _ => "MCP",
        }
    }
}

pub struct Record<'a> {
    pub time: SystemTime,
    pub event: Event,
    pub agent: Option<&'a str>,
    tool: Option<&'a str>,
    pub decision: Option<Verdict>,
    on_behalf_of: Option<&'a str>,
    role: Option<&'a str>,
    /// Tells apart enrolments that have one name.
    enrolment: Option<&'a str>,
    /// The enrolment that delegated to it.
    parent: Option<&'a str>,
    pub upstream: Option<&'a str>,
    pub class: Option<Class>,
    pub rule: Option<&'a str>,
    reason: Option<&'a str>,
    pub peer: Option<String>,
    /// How many refusals like this one were left out before it, to spare the disk.
    pub left_out: Option<u64>,
    /// The number of the record that this one answers.
    pub call: Option<u64>,
    pub outcome: Option<&'static str>,
    pub bytes: Option<usize>,
    pub ms: Option<f64>,
    arguments: Option<&'a Json>,
}

/// `start` is the comma, the key and the colon. A derived `Serialize` would scan each key for escapes.
fn member(out: &mut Vec<u8>, start: &str, value: impl Serialize) {
    out.extend_from_slice(start.as_bytes());
    serde_json::to_writer(out, &value).expect("a Vec takes every write");
}

fn optional(out: &mut Vec<u8>, start: &str, value: Option<impl Serialize>) {
    value.into_iter().for_each(|value| member(out, start, value));
}

fn text(out: &mut Vec<u8>, start: &str, value: Option<&str>) {
    if let Some(value) = value {
        out.extend_from_slice(start.as_bytes());
        Json::write_string(value, out);
    }
}

impl<'a> Record<'a> {
    pub fn new(event: Event, agent: Option<&'a Agent>, decision: impl Into<Option<Verdict>>) -> Self {
        Self {
            time: SystemTime::now(),
            event,
            agent: agent.map(|agent| agent.name.as_str()),
            tool: None,
            decision: decision.into(),
            on_behalf_of: agent.and_then(|agent| agent.on_behalf_of.as_deref()),
            call: None,
            outcome: None,
            bytes: None,
            ms: None,
            role: agent.map(|agent| agent.role.as_str()),
            enrolment: agent.map(|agent| agent.id.as_str()),
            parent: agent.and_then(|agent| agent.parent.as_deref()),
            upstream: None,
            class: None,
            rule: None,
            reason: None,
            peer: None,
            left_out: None,
            arguments: None,
        }
    }

    /// Adds what was asked for: a tool or a method, and its arguments.
    pub fn about(self, tool: &'a str, arguments: &'a Json) -> Self {
        Self { tool: Some(cut(tool, LONGEST_NAME)), arguments: Some(arguments), ..self }
    }

    pub fn because(self, reason: impl Into<Option<&'a str>>) -> Self {
        Self { reason: reason.into().map(|reason| cut(reason, LONGEST_REASON)), ..self }
    }

    /// Leaves the object open, for the chain to close.
    pub fn write_open(&self, out: &mut Vec<u8>) {
        let line_start = out.len();
        member(out, r#"{"v":"#, FORMAT_VERSION);
        let _ = write!(
            out,
            r#","time":"{}""#,
            humantime::format_rfc3339_millis(self.time.max(SystemTime::UNIX_EPOCH))
        );
        member(out, r#","event":"#, self.event);
        member(out, r#","agent":"#, self.agent);
        member(out, r#","tool":"#, self.tool);
        member(out, r#","decision":"#, self.decision);
        text(out, r#","on_behalf_of":"#, self.on_behalf_of);
        text(out, r#","role":"#, self.role);
        text(out, r#","enrolment":"#, self.enrolment);
        text(out, r#","parent":"#, self.parent);
        text(out, r#","upstream":"#, self.upstream);
        optional(out, r#","class":"#, self.class);
        text(out, r#","rule":"#, self.rule);
        text(out, r#","reason":"#, self.reason);
        text(out, r#","peer":"#, self.peer.as_deref());
        optional(out, r#","left_out":"#, self.left_out);
        optional(out, r#","call":"#, self.call);
        optional(out, r#","outcome":"#, self.outcome);
        optional(out, r#","bytes":"#, self.bytes);
        optional(out, r#","ms":"#, self.ms);

        if let Some(arguments) = self.arguments {
            // Written by hand after the rest, so that numbers keep their spelling.
            let end_of_rest = out.len();
            out.extend_from_slice(br#","arguments":"#);
            let start = out.len();
            arguments.write(out);
            if out.len() - start > LONGEST_ARGUMENTS {
                let whole = String::from_utf8(out.split_off(start)).expect("JSON is written as UTF-8");
                let summary = Json::object([
                    ("start", cut(&whole, LONGEST_ARGUMENTS).into()),
                    ("bytes", (whole.len() as u64).into()),
                    ("sha256", hex::encode(sha256(&whole)).into()),
                ]);
                out.truncate(end_of_rest);
                out.extend_from_slice(br#","arguments_cut":"#);
                summary.write(out);
            }
        }
        // So that the file is as safe on a terminal as what `audit show` prints.
        if out[line_start..].iter().fold(0, |most, byte| *byte.max(&most)) >= 0x7f {
            let line = printable(&String::from_utf8_lossy(&out.split_off(line_start)));
            out.extend_from_slice(line.as_bytes());
        }
    }
}
