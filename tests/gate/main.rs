//! The real binary, from outside, against doubles. A file for each promise.
#![cfg(test)]

mod approvals;
mod audit;
mod bounds;
mod broken_upstreams;
mod citations;
mod client_certificates;
mod code_flow;
mod company_sign_in;
mod completions;
mod config;
mod connect;
mod content;
mod crowds;
mod delegation;
mod demo;
mod doctor;
mod dpop;
mod enrolment;
mod evidence;
mod examples;
mod fallen_gate;
mod id_jag;
mod instances;
mod isolation;
mod issuer;
mod judged_call;
#[cfg(unix)]
mod kills;
mod lab;
mod listener;
mod nesting;
mod parsing;
mod policy;
mod policy_commands;
mod real_clients;
mod refresh;
mod restarts;
mod revisions;
mod rotation;
mod routes;
mod sign_in_page;
mod smuggling;
#[cfg(target_os = "linux")]
mod soak;
mod state;
#[cfg(unix)]
mod stopping;
mod tunnel;
mod upstreams;
#[cfg(windows)]
mod windows;
mod workloads;
mod x64dbg;
