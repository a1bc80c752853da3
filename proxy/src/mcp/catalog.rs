//! All upstreams as one server: which name leads where.
//!
//! The instances of one profile are a family, and share one tool list. Where two families have a tool of
//! one name, the first to list it keeps the name for good, and the other's gets a prefix. So it is, too,
//! where two gates of a family define one tool differently, since neither can be trusted to speak for both.

use std::{collections::HashSet, sync::Arc};

use indexmap::IndexMap;
use parking_lot::Mutex;

use crate::upstream::{Upstream, View};

/// The gate's own tools start so, and no upstream's may.
const RESERVED: &str = "gate_";

pub struct Member {
    pub upstream: Arc<Upstream>,
    pub view: Arc<View>,
    /// Its tools are not those of its family, so it is served only at its own path.
    pub deviates: bool,
}

pub struct Family {
    pub name: String,
    pub members: Vec<Member>,
}

pub struct Catalog {
    pub families: Vec<Family>,
    /// By the name that agents see.
    pub names: IndexMap<String, Named, foldhash::fast::RandomState>,
}

/// What a name stands for: one definition of one tool of a family.
#[derive(PartialEq)]
pub struct Named {
    pub family: usize,
    pub tool: String,
    digest: [u8; 32],
}

impl Named {
    /// False if the instance has another definition of the tool, which goes by another name.
    pub fn fits(&self, view: &View) -> bool {
        view.pin(&self.tool).is_none_or(|pin| pin.digest == self.digest)
    }
}

/// The catalog for each part of the gate that has been asked for, kept until a view in it changes.
#[derive(Default)]
pub struct Catalogs(Mutex<foldhash::HashMap<Vec<String>, Arc<Catalog>>>);

impl Catalogs {
    /// `scope` has names that an upstream must all go by. `absent` are debuggers that may come back.
    pub fn get(&self, scope: &[String], upstreams: &[Arc<Upstream>], absent: &[Arc<View>]) -> Arc<Catalog> {
        let in_scope =
            || upstreams.iter().filter(|upstream| scope.iter().all(|name| upstream.view().goes_by(name)));
        let is_current = |catalog: &&Arc<Catalog>| {
            catalog.members().all(|member| member.upstream.has_view(&member.view))
                && catalog.members().count() == in_scope().count()
        };
        let mut kept = self.0.lock();
        if let Some(catalog) = kept.get(scope).filter(is_current) {
            return catalog.clone();
        }
        let catalog = Arc::new(Catalog::new(in_scope(), if scope.is_empty() { absent } else { &[] }));
        // A path can name anything, so what matches nothing is not kept.
        if scope.is_empty() || !catalog.families.is_empty() {
            kept.insert(scope.to_vec(), catalog.clone());
        }
        catalog
    }
}

impl Catalog {
    fn new<'a>(upstreams: impl Iterator<Item = &'a Arc<Upstream>>, absent: &[Arc<View>]) -> Self {
        let mut by_family: IndexMap<String, Vec<Member>> = IndexMap::new();
        for upstream in upstreams {
            let view = upstream.view();
            by_family.entry(view.family().to_owned()).or_default().push(Member {
                upstream: upstream.clone(),
                view,
                deviates: false,
            });
        }
        let mut families: Vec<_> =
            by_family.into_iter().map(|(name, members)| Family { name, members }).collect();
        families.iter_mut().for_each(Family::mark_deviants);

        // Each claim in the order in which it was made, so that a later one can never take an earlier one's name.
        let views =
            families.iter().flat_map(|family| &family.members).map(|member| &member.view).chain(absent);
        let mut claims: Vec<_> =
            views.flat_map(|view| view.pinned_tools().map(move |(tool, pin)| (pin, view, tool))).collect();
        claims.sort_by_key(|(pin, ..)| pin.seen_order);
        let (mut owners, mut has_name) = (IndexMap::<String, (&str, &str, _)>::new(), HashSet::new());
        for (pin, view, tool) in claims {
            let claim = (view.family(), tool, pin.digest);
            if has_name.contains(&claim) {
                continue;
            }
            let is_within_family = owners.get(tool).is_some_and(|(family, ..)| *family == view.family());
            let prefixes = [view.prefix(), view.name()].into_iter().skip(is_within_family.into());
            let mut names =
                [tool.to_owned()].into_iter().chain(prefixes.map(|prefix| format!("{prefix}_{tool}")));
            if let Some(name) = names.find(|name| !name.starts_with(RESERVED) && !owners.contains_key(name)) {
                owners.insert(name, claim);
                has_name.insert(claim);
            }
        }
        let place = |(name, (family, tool, digest)): (String, (&str, &str, _))| {
            Some((
                name,
                Named {
                    family: families.iter().position(|other| other.name == family)?,
                    tool: tool.to_owned(),
                    digest,
                },
            ))
        };
        Self { names: owners.into_iter().filter_map(place).collect(), families }
    }

    pub fn members(&self) -> impl Iterator<Item = &Member> {
        self.families.iter().flat_map(|family| &family.members)
    }

    /// Those that are served here.
    pub fn served(&self) -> impl Iterator<Item = &Member> {
        self.members().filter(|member| !member.deviates)
    }

    pub fn route(&self, public: &str) -> Option<(&Family, &Named)> {
        self.names.get(public).map(|named| (&self.families[named.family], named))
    }

    /// The name of an instance's own definition of a tool.
    pub fn name_at(&self, view: &View, like: &Named) -> Option<&str> {
        let is_it =
            |named: &Named| (named.family, &named.tool) == (like.family, &like.tool) && named.fits(view);
        self.names.iter().find(|(_, named)| is_it(named)).map(|(name, _)| name.as_str())
    }
}

impl Family {
    /// On this machine, a tool's definition is the one that was pinned first. An instance that has another is left out
    /// whole, so that it can neither change nor hide a tool for the rest.
    fn mark_deviants(&mut self) {
        let local = || self.members.iter().filter(|member| !member.view.config.is_gate());
        let agrees = |view: &View| {
            view.config.is_gate()
                || view.tools().all(|(name, tool)| {
                    let pins = local().filter_map(|member| member.view.pin(name));
                    pins.min_by_key(|pin| pin.seen_order).is_some_and(|first| first.digest == tool.digest)
                })
        };
        let verdicts: Vec<_> = self.members.iter().map(|member| agrees(&member.view)).collect();
        // With no instance to prefer, each tool that has changed is hidden by itself.
        if local().any(|member| member.view.listing.is_some() && agrees(&member.view)) {
            self.members.iter_mut().zip(verdicts).for_each(|(member, agrees)| member.deviates = !agrees);
        }
    }

    pub fn served(&self) -> impl Iterator<Item = &Member> + Clone {
        self.members.iter().filter(|member| !member.deviates)
    }

    /// The instances that are there, as far as the gate has seen.
    pub fn live(&self) -> impl Iterator<Item = &Member> + Clone {
        self.served().filter(|member| member.view.listing.is_some() && member.upstream.outage().is_none())
    }
}
