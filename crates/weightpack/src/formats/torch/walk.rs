//! Searching a pickle for everything that holds weights. What cannot be loaded is listed all the same, with the
//! reason, so that a load of the whole file fails and nothing is silently left out.

use std::collections::HashSet;
use std::ops::Range;

use super::FORMAT;
use super::names::{self, Name, Step};
use super::numpy::{Array, Kind};
use super::tensor::{self, Dense, StorageRef, Storages};
use crate::Result;
use crate::formats::listing::{Listing, MAX_AXES, MAX_VISITS, Purpose};
use crate::formats::pickle::{Global, Id, NONE, Object, Pickle, Value};
use crate::formats::view::Unloadable;
use crate::formats::{at_most, invalid};

const MAX_DEPTH: usize = 128;
/// A module's attributes of these names hold what `state_dict` lists without them.
const MODULE_PARTS: [&str; 3] = ["_parameters", "_buffers", "_modules"];

pub(super) struct Walk<'a> {
    pickle: &'a Pickle,
    /// Where the pickle's positions count from in the file, unless it is deflated.
    origin: Option<u64>,
    storages: &'a Storages,
    listing: &'a mut Listing,
    path: Vec<Step>,
    ancestors: Vec<Id>,
    used_storages: HashSet<&'a str>,
    /// An object that keeps its items as attributes too gives two ways to one tensor, under one name.
    listed: HashSet<(Id, String)>,
    /// How many modules the search is within.
    module_depth: usize,
    /// Whether the search is in a part of a module that its `state_dict` leaves out.
    is_outside_state_dict: bool,
    /// The values visited in such parts. Their names do not matter, so one way to each is enough.
    seen_outside: HashSet<Id>,
}

impl<'a> Walk<'a> {
    pub(super) fn new(
        pickle: &'a Pickle,
        origin: Option<u64>,
        storages: &'a Storages,
        listing: &'a mut Listing,
    ) -> Self {
        Self {
            pickle,
            origin,
            storages,
            listing,
            path: Vec::new(),
            ancestors: Vec::new(),
            used_storages: HashSet::new(),
            listed: HashSet::new(),
            module_depth: 0,
            is_outside_state_dict: false,
            seen_outside: HashSet::new(),
        }
    }

    pub(super) fn run(mut self, prefix: Option<&'static str>) -> Result<()> {
        self.path.extend(prefix.map(Step::Word));
        self.visit(self.pickle.root)?;
        for (key, storage) in &self.storages.by_key {
            if !self.used_storages.contains(key.as_str()) {
                let what = Unloadable::new("a storage", "no key or attribute in the pickle leads to it");
                self.listing.add_unloadable(
                    format!("<storage {key}>"),
                    vec![storage.len()],
                    storage.range.clone(),
                    what,
                )?;
            }
        }
        Ok(())
    }

    fn count_visits(&mut self, count: usize) -> Result<()> {
        self.listing.visits += count as u64;
        at_most(self.listing.visits, MAX_VISITS, "ways to pickled values")?;
        Ok(())
    }

    fn visit(&mut self, id: Id) -> Result<()> {
        self.count_visits(1)?;
        let value = self.pickle.get(id);
        let may_hold_weights =
            matches!(value, Value::List(_) | Value::Dictionary(_) | Value::Object(_) | Value::Persistent(_));
        if !may_hold_weights
            || self.ancestors.contains(&id)
            || (self.is_outside_state_dict && !self.seen_outside.insert(id))
        {
            return Ok(());
        }
        self.ancestors.push(id);
        at_most(self.ancestors.len() as u64, MAX_DEPTH, "pickled values within each other")?;
        match value {
            Value::List(items) => match Array::from_state(self.pickle, items) {
                Some(array) => self.array(id, array)?,
                None => self.positions(items)?,
            },
            Value::Dictionary(items) => self.dictionary(items.as_chunks().0)?,
            Value::Object(object) => self.object(id, *object)?,
            Value::Persistent(reference) => self.storage(id, *reference)?,
            _ => {}
        }
        self.ancestors.pop();
        Ok(())
    }

    fn descend(&mut self, step: Step, id: Id) -> Result<()> {
        self.path.push(step);
        self.visit(id)?;
        self.path.pop();
        Ok(())
    }

    fn positions(&mut self, items: &[Id]) -> Result<()> {
        for (position, &item) in items.iter().enumerate() {
            self.descend(Step::Position(position), item)?;
        }
        Ok(())
    }

    fn dictionary(&mut self, pairs: &[[Id; 2]]) -> Result<()> {
        let pickle = self.pickle;
        let has = |name| pairs.iter().any(|&[key, _]| pickle.bytes(key) == Some(str::as_bytes(name)));
        if MODULE_PARTS.into_iter().all(has) {
            self.module_depth += 1;
            self.module(pairs)?;
            self.module_depth -= 1;
            return Ok(());
        }
        for (position, &[key, item]) in pairs.iter().enumerate() {
            self.descend(Step::Key { key, position }, item)?;
        }
        Ok(())
    }

    /// Lists what the `state_dict` of a module with these attributes would have.
    fn module(&mut self, attributes: &[[Id; 2]]) -> Result<()> {
        let pickle = self.pickle;
        let mut transient = HashSet::new();
        if let Some(&[_, set]) =
            attributes.iter().find(|&&[key, _]| pickle.text(key) == Some("_non_persistent_buffers_set"))
        {
            // Before protocol 4, a set is a call with a list.
            let list = if let Some((_, &[list])) = pickle.call(set) { list } else { set };
            let names = pickle.list(list).unwrap_or_default();
            self.count_visits(names.len())?;
            transient.extend(names.iter().filter_map(|&name| pickle.bytes(name)));
        }
        for (position, &[key, value]) in attributes.iter().enumerate() {
            match (pickle.text(key).unwrap_or_default(), pickle.pairs(value)) {
                ("_buffers", Some(buffers)) => {
                    for (position, &[key, buffer]) in buffers.iter().enumerate() {
                        if pickle.bytes(key).is_some_and(|name| transient.contains(name)) {
                            self.descend_outside_state_dict(Step::Key { key, position }, buffer)?;
                        } else {
                            self.descend(Step::Key { key, position }, buffer)?;
                        }
                    }
                }
                (part, _) if MODULE_PARTS.contains(&part) => self.visit(value)?,
                // A quantised layer keeps its weights in one, and its own code puts them in its `state_dict`.
                _ if self.is_script_object(value) => {
                    self.descend(Step::Key { key, position }, value)?;
                }
                _ => self.descend_outside_state_dict(Step::Key { key, position }, value)?,
            }
        }
        Ok(())
    }

    fn is_script_object(&self, id: Id) -> bool {
        matches!(self.pickle.call(id), Some((Global { package: "torch", name: "ScriptObject" }, _)))
    }

    fn descend_outside_state_dict(&mut self, step: Step, id: Id) -> Result<()> {
        let was_outside = std::mem::replace(&mut self.is_outside_state_dict, true);
        self.descend(step, id)?;
        self.is_outside_state_dict = was_outside;
        Ok(())
    }

    /// Visits an object's state, which for a class with slots is two dictionaries.
    fn attributes(&mut self, state: Id) -> Result<()> {
        let is_dictionary = |id| matches!(self.pickle.get(id), Value::Dictionary(_));
        match self.pickle.list(state) {
            Some(&[plain, slots]) if (plain == NONE || is_dictionary(plain)) && is_dictionary(slots) => {
                self.visit(plain)?;
                self.visit(slots)
            }
            _ => self.visit(state),
        }
    }

    /// A module's `state_dict` has its parameters without their attributes.
    fn tensor_attributes(&mut self, state: Id) -> Result<()> {
        if self.module_depth > 0 {
            self.descend_outside_state_dict(Step::Word("attributes"), state)
        } else {
            self.attributes(state)
        }
    }

    fn object(&mut self, id: Id, object: Object) -> Result<()> {
        let callee = self.pickle.global(object.callee).unwrap_or_default();
        if callee.package == "torch"
            && Dense::is_rebuilt_by(callee.name)
            && (object.state, object.items) != (NONE, NONE)
        {
            return Err(self.malformed_tensor());
        }
        self.call(id, callee, self.pickle.list(object.arguments).unwrap_or_default())?;
        self.visit(object.keywords)?;
        self.visit(object.items)?;
        self.attributes(object.state)
    }

    fn call(&mut self, id: Id, callee: Global<'_>, arguments: &[Id]) -> Result<()> {
        let pickle = self.pickle;
        match (callee.package, callee.name, arguments) {
            // A tensor that has attributes, or is of a subclass.
            (
                "torch",
                "_rebuild_from_type" | "_rebuild_from_type_v2",
                &[function, _class, arguments, state],
            ) => {
                let function = pickle.global(function).unwrap_or_default().name;
                self.rebuild(id, function, pickle.list(arguments).unwrap_or_default())?;
                if function == "_rebuild_wrapper_subclass" {
                    self.attributes(state)
                } else {
                    self.tensor_attributes(state)
                }
            }
            ("torch", "_rebuild_parameter_with_state", &[tensor, _requires_grad, _hooks, state]) => {
                self.visit(tensor)?;
                self.tensor_attributes(state)
            }
            ("torch", "_rebuild_parameter" | "Parameter" | "reduce_graph_module", &[inner, ..])
            | ("torch", "restore_type_tag" | "build_tensorlist", &[inner, ..])
            | ("cupy", "array", &[inner])
            | ("jax", "_reconstruct_array", &[_, _, inner, _])
            | ("copyreg" | "copy_reg", "_reconstructor", &[_, _, inner])
            | ("builtins" | "__builtin__", "set" | "frozenset", &[inner]) => self.visit(inner),
            ("torch", function, _) if function.starts_with("_rebuild_") => {
                self.rebuild(id, function, arguments)
            }
            ("numpy", "_frombuffer", _) => match Array::from_buffer(pickle, arguments) {
                Some(array) => self.array(id, array),
                None => Err(self.malformed_tensor()),
            },
            ("array", "array" | "_array_reconstructor", _) => {
                self.unloadable(id, Vec::new(), Unloadable::of_unknown_type("an array.array"))
            }
            // Python 2 gives an `OrderedDict` a list of pairs.
            ("collections", "OrderedDict", &[pairs]) if pickle.list(pairs).is_some() => {
                let pair = |&id: &Id| <[Id; 2]>::try_from(pickle.list(id)?).ok();
                let pairs: Option<Vec<_>> = pickle.list(pairs).unwrap_or_default().iter().map(pair).collect();
                self.dictionary(&pairs.ok_or_else(|| invalid(FORMAT, "an OrderedDict is malformed"))?)
            }
            // A mapping that is made from a dictionary has that dictionary's keys.
            (_, _, &[items]) if matches!(pickle.get(items), Value::Dictionary(_)) => self.visit(items),
            _ => self.positions(arguments),
        }
    }

    /// Lists what one of PyTorch's `_rebuild_*` functions would make.
    fn rebuild(&mut self, id: Id, function: &str, arguments: &[Id]) -> Result<()> {
        let pickle = self.pickle;
        let shape = |id| pickle.counts(id, MAX_AXES).unwrap_or_default();
        let name_of = |id| pickle.global(id).unwrap_or_default().name;
        match (function, arguments) {
            _ if Dense::is_rebuilt_by(function) => {
                let tensor = Dense::parse(pickle, self.storages, function, arguments);
                self.dense(id, tensor.ok_or_else(|| self.malformed_tensor())?)?;
                // A quantised tensor's scales may be tensors.
                match arguments.get(4) {
                    Some(&scales) if function == "_rebuild_qtensor" => {
                        self.descend_outside_state_dict(Step::Word("scales"), scales)
                    }
                    _ => Ok(()),
                }
            }
            ("_rebuild_device_tensor_from_cpu_tensor", &[tensor, ..]) => self.visit(tensor),
            ("_rebuild_device_tensor_from_numpy", &[array, dtype, ..]) => {
                let state = if let Value::Object(object) = pickle.get(array) {
                    pickle.list(object.state)
                } else {
                    None
                };
                match state.and_then(|state| Array::from_state(pickle, state)).map(|array| array.kind) {
                    Some(Kind::Numbers(stored)) if Some(stored) == tensor::dtype(name_of(dtype)) => {
                        self.visit(array)
                    }
                    _ => self.unloadable(
                        id,
                        Vec::new(),
                        Unloadable::new(name_of(dtype), "its values were saved as another type"),
                    ),
                }
            }
            ("_rebuild_meta_tensor_no_storage", &[dtype, size, ..]) => {
                let what = Unloadable::new(name_of(dtype), "it was on the meta device, and has no values");
                self.unloadable(id, shape(size), what)
            }
            // The values of such a class, a DTensor for one, are in its attributes.
            ("_rebuild_wrapper_subclass", &[class, _dtype, size, ..]) => {
                let why = "only its class can make it from its attributes, which load by their own names";
                self.unloadable(id, shape(size), Unloadable::new(name_of(class), why))
            }
            ("_rebuild_sparse_tensor", &[_layout, parts]) => {
                let parts = pickle.list(parts).unwrap_or_default();
                let is_tensor = |&id: &Id| pickle.call(id).is_some_and(|(callee, _)| callee.name != "Size");
                let words: &[_] = match parts.get(2) {
                    Some(third) if is_tensor(third) => &["compressed_indices", "plain_indices", "values"],
                    _ => &["indices", "values"],
                };
                let size = match parts.get(words.len()).and_then(|&size| pickle.call(size)) {
                    Some((_, &[extents])) => shape(extents),
                    _ => Vec::new(),
                };
                self.unloadable(
                    id,
                    size,
                    Unloadable::new("sparse", "only its indices and values load, by their own names"),
                )?;
                for (word, &part) in words.iter().zip(parts) {
                    self.descend(Step::Word(word), part)?;
                }
                Ok(())
            }
            _ => {
                let kind = function.trim_start_matches("_rebuild_").replace('_', " ");
                self.unloadable(id, Vec::new(), Unloadable::of_unknown_type(format!("a {kind}")))?;
                self.positions(arguments)
            }
        }
    }

    /// A storage that was saved by itself.
    fn storage(&mut self, id: Id, reference: Id) -> Result<()> {
        // The form from before PyTorch 1.6 refers to classes in this way too.
        let Some(reference) = StorageRef::parse(self.pickle, reference) else { return Ok(()) };
        self.dense(id, Dense::of_storage(&reference, self.storages).ok_or_else(|| self.malformed_tensor())?)
    }

    fn dense(&mut self, id: Id, tensor: Dense<'a>) -> Result<()> {
        self.used_storages.insert(tensor.key);
        if self.is_outside_state_dict {
            let name = names::name(self.pickle, &self.path)?.text;
            return self.listing.only_for(Purpose::Packing, |listing| tensor.add_to(listing, name));
        }
        match self.claim_name(id, tensor.stored())? {
            Some(name) => tensor.add_to(self.listing, name),
            None => Ok(()),
        }
    }

    fn array(&mut self, id: Id, array: Array) -> Result<()> {
        match array.kind {
            Kind::NotNumbers => Ok(()),
            Kind::Objects => self.visit(array.data),
            Kind::Numbers(_) | Kind::Unloadable(_) => {
                let Some(name) = self.claim_name(id, 0..0)? else { return Ok(()) };
                // The pickle must be readable with no base model, so no part of it may be packed as a tensor.
                self.listing.only_for(Purpose::Loading, |listing| {
                    array.add_to(listing, name, self.pickle, self.origin)
                })
            }
        }
    }

    fn unloadable(&mut self, id: Id, shape: Vec<u64>, what: Unloadable) -> Result<()> {
        match self.claim_name(id, 0..0)? {
            Some(name) => self.listing.add_unloadable(name, shape, 0..0, what),
            None => Ok(()),
        }
    }

    /// The name under which to list this value, or `None` if it needs no listing by the caller. One that has no
    /// true name is listed here, as unloadable.
    fn claim_name(&mut self, id: Id, stored: Range<u64>) -> Result<Option<String>> {
        if self.is_outside_state_dict {
            return Ok(None);
        }
        let Name { text, has_unknown_key } = names::name(self.pickle, &self.path)?;
        if !self.listed.insert((id, text.clone())) {
            // Making the name again is work that the limit on the listing's text does not see.
            self.count_visits(text.len())?;
            return Ok(None);
        }
        if has_unknown_key {
            let what = Unloadable::new(
                "a tensor",
                "its key is an object, and not a string, a number or a tuple of those",
            );
            self.listing.add_unloadable(text, Vec::new(), stored, what)?;
            return Ok(None);
        }
        Ok(Some(text))
    }

    fn malformed_tensor(&self) -> crate::Error {
        let error = invalid(FORMAT, "its description is malformed, or does not match its storage");
        match names::name(self.pickle, &self.path) {
            Ok(name) => error.in_tensor(&name.text),
            Err(_) => error,
        }
    }
}
