//! A result that is set exactly once, on one thread, and read on any other.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Condvar, Mutex};
use std::time::Duration;

use super::clock::{self, MICROSECOND, Nanos};
use super::sync::{lock, wait_until};
use crate::error::{Error, Result, err};

/// How long a waiter yields before it sleeps. A wake-up would add a tenth or more to a shorter wait.
const SPIN: Nanos = 300 * MICROSECOND;

/// Called with the result. A hook runs on an engine thread, so it is never the application's code.
type Hook<T> = Box<dyn FnOnce(Result<T>) + Send>;

/// Ends a step of [`Outcome::before_set`], on any thread.
pub type Resume = Box<dyn FnOnce(Result<()>) + Send>;

type Step<T> = Box<dyn FnOnce(Arc<Cell<T>>, Result<T>) + Send>;

struct Cell<T> {
    is_set: AtomicBool,
    state: Mutex<State<T>>,
    changed: Condvar,
}

struct State<T> {
    result: Option<Result<T>>,
    /// Replaces the result if that is a success.
    forced_error: Option<Error>,
    steps: Vec<Step<T>>,
    has_sleeper: bool,
    /// The result is about to come, so a sleeper should spin again.
    is_near: bool,
    hooks: Vec<Hook<T>>,
}

/// The end that sets the result. Dropping it unset reports that the engine has shut down, so that
/// no waiter hangs.
pub struct Promise<T: Clone>(Option<Arc<Cell<T>>>);

/// The reading end.
#[derive(Clone)]
pub struct Outcome<T>(Arc<Cell<T>>);

pub fn promise<T: Clone>() -> (Promise<T>, Outcome<T>) {
    let state = Mutex::new(State {
        result: None,
        forced_error: None,
        steps: Vec::new(),
        has_sleeper: false,
        is_near: false,
        hooks: Vec::new(),
    });
    let cell = Arc::new(Cell { is_set: AtomicBool::new(false), state, changed: Condvar::new() });
    (Promise(Some(cell.clone())), Outcome(cell))
}

impl<T: Clone> Promise<T> {
    pub fn outcome(&self) -> Option<Outcome<T>> {
        self.0.clone().map(Outcome)
    }

    pub fn keep(mut self, result: Result<T>) {
        if let Some(cell) = self.0.take() {
            cell.set(result);
        }
    }
}

impl<T: Clone> Drop for Promise<T> {
    fn drop(&mut self) {
        if let Some(cell) = self.0.take() {
            cell.set(Err(err!(Closed, "the engine has shut down")));
        }
    }
}

impl<T: Clone> Cell<T> {
    fn set(self: Arc<Self>, result: Result<T>) {
        let mut state = lock(&self.state);
        if let Some(step) = state.steps.pop() {
            drop(state);
            return step(self, result);
        }
        let result = result.and_then(|value| state.forced_error.take().map_or(Ok(value), Err));
        // The flag is set before the hooks run. A thread that a hook wakes then waits for the lock
        // and finds the result, instead of polling an unset flag.
        self.is_set.store(true, Ordering::Release);
        for hook in state.hooks.drain(..) {
            hook(result.clone());
        }
        state.result = Some(result);
        let has_sleeper = state.has_sleeper;
        drop(state);
        if has_sleeper {
            self.changed.notify_all();
        }
    }
}

impl<T: Clone> Outcome<T> {
    pub fn poll(&self) -> Option<Result<T>> {
        self.0.is_set.load(Ordering::Acquire).then(|| lock(&self.0.state).result.clone())?
    }

    pub fn wait_timeout(&self, timeout: Duration) -> Option<Result<T>> {
        if timeout.is_zero() {
            return self.poll();
        }
        let until = clock::now().saturating_add(clock::nanos(timeout));
        loop {
            let spin_until = until.min(clock::now() + SPIN);
            while !self.0.is_set.load(Ordering::Acquire) && clock::now() < spin_until {
                if !super::spin::try_yield() {
                    break;
                }
            }
            let rest = Duration::from_nanos(until.saturating_sub(clock::now()));
            let mut state = wait_until(&self.0.changed, lock(&self.0.state), rest, |state| {
                state.has_sleeper |= !rest.is_zero();
                state.result.is_some() || state.is_near || rest.is_zero()
            });
            if state.result.is_some() || !std::mem::take(&mut state.is_near) {
                return state.result.clone();
            }
        }
    }

    /// Wakes whoever sleeps for the result, so that they are spinning when it comes.
    pub fn expect_soon(&self) {
        let mut state = lock(&self.0.state);
        if state.has_sleeper {
            state.is_near = true;
            drop(state);
            self.0.changed.notify_all();
        }
    }

    pub fn wait(&self) -> Result<T> {
        loop {
            if let Some(result) = self.wait_timeout(Duration::MAX) {
                return result;
            }
        }
    }

    /// Makes the result a failure when it comes, without making it come sooner. Does nothing if the
    /// result is already set.
    pub fn force_failure(&self, error: Error) {
        lock(&self.0.state).forced_error = Some(error);
    }

    /// Calls `step` when the result comes, and nobody sees the result until the step has resumed it.
    /// The step must not block, and its error replaces a success. Call this before the result can be
    /// set.
    pub fn before_set(&self, step: impl FnOnce(Resume) + Send + 'static)
    where
        T: Send + 'static,
    {
        self.before_set_if(|_| true, step);
    }

    /// Like [`before_set`](Self::before_set), but only for a result that `is_needed` accepts.
    pub fn before_set_if(
        &self,
        is_needed: impl FnOnce(&Result<T>) -> bool + Send + 'static,
        step: impl FnOnce(Resume) + Send + 'static,
    ) where
        T: Send + 'static,
    {
        lock(&self.0.state).steps.push(Box::new(|cell, result| {
            if !is_needed(&result) {
                return cell.set(result);
            }
            step(Box::new(|stepped| cell.set(result.and_then(|value| stepped.map(|()| value)))))
        }));
    }

    /// Calls `hook` with the result, now if there is one.
    pub fn then(&self, hook: impl FnOnce(Result<T>) + Send + 'static) {
        let mut state = lock(&self.0.state);
        match &state.result {
            Some(result) => hook(result.clone()),
            None => state.hooks.push(Box::new(hook)),
        }
    }
}

impl<T: Clone + Send + 'static> Outcome<T> {
    pub fn ready(result: Result<T>) -> Self {
        let (promise, outcome) = promise();
        promise.keep(result);
        outcome
    }

    /// An outcome that `convert` makes of this one, on the thread that sets this one.
    pub fn map<U: Clone + Send + 'static>(
        &self,
        convert: impl FnOnce(Result<T>) -> Result<U> + Send + 'static,
    ) -> Outcome<U> {
        let (promise, converted) = promise();
        self.then(move |result| promise.keep(convert(result)));
        converted
    }

    /// The outcome of a step that starts when this outcome is set. Starting it must not block.
    pub fn followed_by<U: Clone + Send + 'static>(
        &self,
        start: impl FnOnce(Result<T>) -> Outcome<U> + Send + 'static,
    ) -> Outcome<U> {
        let (promise, last) = promise();
        self.then(move |result| start(result).then(move |result| promise.keep(result)));
        last
    }
}

/// Combines outcomes into one that is set when the last of them is, with their results in order.
pub fn all<T: Clone + Send + 'static>(outcomes: Vec<Outcome<T>>) -> Outcome<Vec<Result<T>>> {
    /// Collects the results, and sets the combined one when the last hook drops it.
    struct Tally<T: Clone>(Option<Promise<Vec<Result<T>>>>, Vec<Option<Result<T>>>);

    impl<T: Clone> Drop for Tally<T> {
        fn drop(&mut self) {
            self.0
                .take()
                .into_iter()
                .for_each(|it| it.keep(Ok(self.1.drain(..).flatten().collect())));
        }
    }

    let (promise, all) = promise();
    let tally = Arc::new(Mutex::new(Tally(Some(promise), vec![None; outcomes.len()])));
    for (index, outcome) in outcomes.iter().enumerate() {
        let tally = tally.clone();
        outcome.then(move |result| lock(&tally).1[index] = Some(result));
    }
    all
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::error::ErrorKind;

    #[test]
    fn a_step_comes_before_the_hooks_and_fails_only_a_success() {
        let revoked = Err(err!(Revoked, "it was revoked"));
        for (result, seen) in [(Ok(()), ErrorKind::Cuda), (revoked, ErrorKind::Revoked)] {
            let ((promise, outcome), (say, said)) = (promise(), std::sync::mpsc::channel());
            let (hand_over, handed) = std::sync::mpsc::channel();
            outcome.then(move |result| say.send(result.err().map(|it| it.kind())).unwrap());
            outcome.before_set(move |resume| hand_over.send(resume).unwrap());
            promise.keep(result);
            assert!(outcome.poll().is_none() && said.try_recv().is_err());
            handed.try_recv().unwrap()(Err(err!(Cuda, "it cannot flush")));
            assert_eq!(said.try_recv(), Ok(Some(seen)));
            assert_eq!(outcome.wait().unwrap_err().kind(), seen);
        }
    }
}
