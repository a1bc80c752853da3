//! Shapes: allow-lists over the whole decoded value of an argument.

use std::{collections::BTreeSet, sync::Arc, sync::OnceLock};

use indexmap::IndexMap;
use regex::Regex;
use serde::Deserialize;

use crate::{Class, Json, did_you_mean, syntax::Syntax};

/// A named shape as a profile writes it: one kind, and words for the agent that is refused.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct ShapeSpec {
    hint: Option<String>,
    /// The least class of a call that has a value of this shape.
    class: Option<Class>,
    pattern: Option<String>,
    syntax: Option<Syntax>,
    values: Option<Vec<Json>>,
    any_of: Option<Vec<String>>,
    list: Option<String>,
    one_or_list: Option<String>,
    object: Option<IndexMap<String, String>>,
    every_text: Option<String>,
}

#[derive(Debug)]
pub(crate) struct Shape {
    kind: Kind,
    class: Class,
    pub hint: String,
}

#[derive(Debug)]
enum Kind {
    /// The upstream treats the value as data.
    Any,
    Pattern(Pattern),
    Syntax(Syntax),
    Values(Vec<Json>),
    AnyOf(Vec<Arc<Shape>>),
    List(Arc<Shape>),
    OneOrList(Arc<Shape>),
    Object(Fields),
    EveryText(Arc<Shape>),
}

/// A regular expression over a whole string. Compiled on first use: most profiles are never used.
#[derive(Debug)]
pub(crate) struct Pattern {
    anchored: String,
    compiled: OnceLock<Option<Regex>>,
}

impl Pattern {
    fn lazy(source: &str) -> Self {
        // In verbose mode the line break ends a trailing comment, and is not matched.
        let end = if source.starts_with("(?x)") { "\n" } else { "" };
        Self { anchored: format!(r"\A(?:{source}{end})\z"), compiled: OnceLock::new() }
    }

    pub fn checked(source: &str) -> Result<Self, String> {
        let invalid = |error| format!("the pattern is not a valid regular expression: {error}");
        // Alone first: `a)|(b` is valid only between our brackets, where it escapes the anchors.
        Regex::new(source).map_err(invalid)?;
        let pattern = Self::lazy(source);
        let compiled = Regex::new(&pattern.anchored).map_err(invalid)?;
        Ok(Self { compiled: Some(compiled).into(), ..pattern })
    }

    pub fn matches(&self, text: &str) -> bool {
        let regex = self.compiled.get_or_init(|| Regex::new(&self.anchored).ok());
        regex.as_ref().is_some_and(|regex| regex.is_match(text))
    }
}

/// The members that an object may have.
#[derive(Debug)]
pub(crate) struct Fields(pub IndexMap<String, Field>);

#[derive(Debug)]
pub(crate) struct Field {
    pub shape: Arc<Shape>,
    pub required: bool,
}

/// What an upstream does with a string that holds JSON.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum JsonInStrings {
    #[default]
    Ignored,
    Decoded,
    /// `Decoded`, for a value that came out of this many strings.
    #[serde(skip)]
    Inside(u8),
}

impl JsonInStrings {
    /// The text, if the upstream might see another value in it than we do.
    pub fn suspect(self, value: &Json) -> Option<&str> {
        let text = value.as_str().filter(|_| self != Self::Ignored)?;
        text.trim_start().starts_with(['[', '{', '"']).then_some(text)
    }

    /// Each string starts the count of levels anew, so without a limit on these the stack would run out.
    fn one_layer_in(self) -> Option<Self> {
        const MOST_LAYERS: u8 = 4;
        let layers = if let Self::Inside(layers) = self { layers } else { 0 };
        (layers < MOST_LAYERS).then_some(Self::Inside(layers + 1))
    }
}

impl Shape {
    /// The class that `value` gives its call, or `None` if it does not have this shape.
    pub fn judge(&self, value: &Json, strings: JsonInStrings) -> Option<Class> {
        let class = match (&self.kind, strings.suspect(value)) {
            (Kind::Any, _) => Class::Read,
            // These take no string, so the decoded value is the only reading that can run.
            (Kind::List(_) | Kind::Object(_), Some(text)) => self.judge_decoded(text, strings)?,
            (Kind::OneOrList(item), Some(text)) if matches!(item.kind, Kind::Object(_)) => {
                self.judge_decoded(text, strings)?
            }
            // Whether it is decoded depends on a type that we can't see, so both readings must fit.
            // What we can't parse, a more lenient parser still might.
            (_, Some(text)) => {
                let decoded = self.judge_decoded(text, strings)?;
                self.judge_as_written(value, JsonInStrings::Ignored)?.max(decoded)
            }
            (_, None) => self.judge_as_written(value, strings)?,
        };
        Some(class.max(self.class))
    }

    fn judge_decoded(&self, text: &str, strings: JsonInStrings) -> Option<Class> {
        self.judge(&Json::parse(text).ok()?, strings.one_layer_in()?)
    }

    fn judge_as_written(&self, value: &Json, strings: JsonInStrings) -> Option<Class> {
        let fits = |yes: bool| yes.then_some(Class::Read);
        match (&self.kind, value) {
            (Kind::Any, _) => fits(true),
            (Kind::Pattern(pattern), Json::String(text) | Json::Number(text)) => fits(pattern.matches(text)),
            (Kind::Syntax(syntax), Json::String(text) | Json::Number(text)) => syntax.judge(text),
            (Kind::Values(values), _) => fits(values.contains(value)),
            (Kind::AnyOf(shapes), _) => shapes.iter().filter_map(|shape| shape.judge(value, strings)).min(),
            (Kind::List(item) | Kind::OneOrList(item), Json::Array(items)) => {
                most_severe(items.iter().map(|value| item.judge(value, strings)))
            }
            (Kind::OneOrList(item), _) => item.judge(value, strings),
            (Kind::Object(fields), Json::Object(_)) => fields.judge(value, strings).ok(),
            (Kind::EveryText(text), Json::String(_)) => text.judge(value, JsonInStrings::Ignored),
            (Kind::EveryText(_), _) => {
                let parts = value.items().iter().chain(value.members().iter().map(|(_, part)| part));
                most_severe(parts.map(|part| self.judge(part, strings)))
            }
            _ => None,
        }
    }

    /// Every class that some value of this shape gives its call.
    pub fn classes(&self) -> BTreeSet<Class> {
        let inner: BTreeSet<_> = match &self.kind {
            Kind::Any | Kind::Pattern(_) | Kind::Values(_) => [Class::Read].into(),
            Kind::Syntax(syntax) => syntax.classes().iter().copied().collect(),
            Kind::AnyOf(shapes) => shapes.iter().flat_map(|shape| shape.classes()).collect(),
            Kind::List(item) | Kind::OneOrList(item) | Kind::EveryText(item) => item.classes(),
            Kind::Object(fields) => fields.classes(),
        };
        inner.into_iter().map(|class| class.max(self.class)).collect()
    }
}

pub(crate) fn most_severe(classes: impl IntoIterator<Item = Option<Class>>) -> Option<Class> {
    classes.into_iter().try_fold(Class::Read, |worst, class| Some(worst.max(class?)))
}

/// Why an object does not fit its fields.
pub(crate) enum Misfit<'a> {
    Unknown(&'a str),
    Shape(&'a str, &'a Shape),
}

impl Fields {
    pub fn judge<'a>(&'a self, object: &'a Json, strings: JsonInStrings) -> Result<Class, Misfit<'a>> {
        let mut worst = Class::Read;
        for (name, value) in object.members() {
            let field = self.0.get(name).ok_or(Misfit::Unknown(name))?;
            // Models send null for what they mean to leave out, and upstreams read it so.
            if *value != Json::Null || field.required {
                worst =
                    worst.max(field.shape.judge(value, strings).ok_or(Misfit::Shape(name, &field.shape))?);
            }
        }
        match self.0.iter().find(|(name, field)| field.required && object.get(name).is_none()) {
            Some((name, field)) => Err(Misfit::Shape(name, &field.shape)),
            None => Ok(worst),
        }
    }

    pub fn classes(&self) -> BTreeSet<Class> {
        let required = self.0.values().filter(|field| field.required);
        let least =
            required.filter_map(|field| field.shape.classes().pop_first()).max().unwrap_or(Class::Read);
        let all = self.0.values().flat_map(|field| field.shape.classes());
        all.chain([least]).filter(|class| *class >= least).collect()
    }
}

/// Shapes by name. A shape may use those that were defined before it.
#[derive(Clone, Debug)]
pub(crate) struct Shapes(IndexMap<String, Arc<Shape>>);

/// Whose text a shape is. Ours is compiled by the tests; a user's is checked when it is loaded.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Author {
    BuiltIn,
    User,
}

impl Shapes {
    pub fn new() -> Self {
        let any = Shape { kind: Kind::Any, class: Class::Read, hint: "any value".into() };
        Self([("any".to_owned(), Arc::new(any))].into())
    }

    pub fn define(&mut self, name: &str, spec: &ShapeSpec, author: Author) -> Result<(), String> {
        let shape = self.build(name, spec, author).map_err(|cause| format!("shape `{name}`: {cause}"))?;
        self.0.insert(name.to_owned(), Arc::new(shape));
        Ok(())
    }

    fn build(&self, name: &str, spec: &ShapeSpec, author: Author) -> Result<Shape, String> {
        let pattern = |source: &String| match author {
            Author::BuiltIn => Ok(Pattern::lazy(source)),
            Author::User => Pattern::checked(source),
        };
        let each = |names: &Vec<String>| names.iter().map(|name| self.get(name)).collect::<Result<_, _>>();
        let kinds = [
            spec.pattern.as_ref().map(|source| pattern(source).map(Kind::Pattern)),
            spec.syntax.map(|syntax| Ok(Kind::Syntax(syntax))),
            spec.values.clone().map(|values| Ok(Kind::Values(values))),
            spec.any_of.as_ref().map(|names| each(names).map(Kind::AnyOf)),
            spec.list.as_ref().map(|item| self.get(item).map(Kind::List)),
            spec.one_or_list.as_ref().map(|item| self.get(item).map(Kind::OneOrList)),
            spec.object.as_ref().map(|fields| self.fields(fields).map(Kind::Object)),
            spec.every_text.as_ref().map(|text| self.get(text).map(Kind::EveryText)),
        ];
        let mut kinds = kinds.into_iter().flatten();
        let (Some(kind), None) = (kinds.next(), kinds.next()) else {
            return Err("give exactly one of pattern, syntax, values, any_of, list, one_or_list, object \
                        and every_text"
                .into());
        };
        let hint = spec.hint.clone().unwrap_or_else(|| format!("of the shape `{name}`"));
        Ok(Shape { kind: kind?, class: spec.class.unwrap_or(Class::Read), hint })
    }

    fn get(&self, name: &str) -> Result<Arc<Shape>, String> {
        self.0.get(name).cloned().ok_or_else(|| {
            let advice = did_you_mean(name, self.0.keys().map(String::as_str));
            format!("no shape `{name}` is defined above this point; {advice}")
        })
    }

    /// Fields from `name = "shape"` pairs. A `!` after the shape means that the field must be there.
    pub fn fields<'a>(
        &self,
        specs: impl IntoIterator<Item = (&'a String, &'a String)>,
    ) -> Result<Fields, String> {
        let field = |(name, spec): (&String, &String)| {
            let shape = self.get(spec.trim_end_matches('!'))?;
            Ok((name.clone(), Field { shape, required: spec.ends_with('!') }))
        };
        specs.into_iter().map(field).collect::<Result<_, String>>().map(Fields)
    }
}
