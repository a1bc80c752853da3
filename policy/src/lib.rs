//! What a debugger call does, and who may make it.
//!
//! A [`Profile`] gives each call a [`Class`] from its tool and arguments. A [`Role`] turns that into a
//! verdict. [`Role::decide`] is the only source of a [`Permit`], and a permit owns the call that was
//! judged. This crate does no I/O.

mod claims;
mod class;
mod classifier;
mod condition;
mod decide;
mod idle;
mod json;
mod path;
mod problem;
mod profile;
mod profiles;
mod proposal;
mod role;
mod rule;
mod scope;
mod shape;
mod syntax;

pub use claims::{Claims, one_or_more};
pub use class::Class;
pub use classifier::{ClassGlobs, Classed, Classifier};
pub use decide::{Context, Decision, Permit, Reason, Refused, ToolCall, Verdict};
pub use json::{Json, JsonError, MAX_DEPTH};
pub use path::{Disk, Paths, Platform};
pub use problem::{Problem, did_you_mean};
pub use profile::{Profile, ProfileSpec, SetUp};
pub use profiles::{Detection, Profiles};
pub use proposal::Proposal;
pub use role::{DEFAULT_CALLS_PER_MINUTE, DEFAULT_ROLE, Role, RoleSpec, Roles};
pub use scope::Scope;
