//! One line of the audit log.

use std::time::SystemTime;

use breakgate_policy::{Class, Json, Verdict};
use serde::{Deserialize, Serialize, Serializer};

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

#[derive(Serialize)]
pub struct Record<'a> {
    v: u32,
    #[serde(serialize_with = "rfc3339")]
    pub time: SystemTime,
    pub event: Event,
    pub agent: Option<&'a str>,
    tool: Option<&'a str>,
    pub decision: Option<Verdict>,
    #[serde(skip_serializing_if = "Option::is_none")]
    on_behalf_of: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    role: Option<&'a str>,
    /// Tells apart enrolments that have one name.
    #[serde(skip_serializing_if = "Option::is_none")]
    enrolment: Option<&'a str>,
    /// The enrolment that delegated to it.
    #[serde(skip_serializing_if = "Option::is_none")]
    parent: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub upstream: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub class: Option<Class>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rule: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    reason: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub peer: Option<String>,
    /// How many refusals like this one were left out before it, to spare the disk.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub left_out: Option<u64>,
    /// The number of the record that this one answers.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub call: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub outcome: Option<&'static str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub bytes: Option<usize>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ms: Option<f64>,
    #[serde(skip)]
    arguments: Option<&'a Json>,
}

fn rfc3339<S: Serializer>(time: &SystemTime, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_str(&humantime::format_rfc3339_millis((*time).max(SystemTime::UNIX_EPOCH)))
}

impl<'a> Record<'a> {
    pub fn new(event: Event, agent: Option<&'a Agent>, decision: impl Into<Option<Verdict>>) -> Self {
        Self {
            v: FORMAT_VERSION,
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
        serde_json::to_writer(&mut *out, self).expect("a Vec takes every write");
        out.pop();
        if let Some(arguments) = self.arguments {
            // Written by hand after the rest, so that numbers keep their spelling.

            let end_of_rest = out.len();
            out.extend_from_slice(br#","arguments":"#);
            let start = out.len();
            arguments.write(out);
            if out.len() - start > LONGEST_ARGUMENTS {
                let whole = String::from_utf8_lossy(&out.split_off(start)).into_owned();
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
        if out[line_start..].iter().any(|byte| *byte >= 0x7f) {
            let line = printable(&String::from_utf8_lossy(&out.split_off(line_start)));
            out.extend_from_slice(line.as_bytes());
        }
    }
}
