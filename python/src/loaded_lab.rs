//! A [`rrmaj::Lab`] that jobs share. The first job that needs it creates it.

use std::sync::{Arc, Mutex, PoisonError, RwLock};

use rrmaj::results::{Observer, Progress};
use rrmaj::{Error, Lab, Machine, Settings, Team};

use crate::job::{JobContext, lock_mutex};

pub struct LoadedLab {
    pub settings: Settings,
    pub machine: Machine,
    /// Whether the team is sized for the questions of its only call, as the program's default team is.
    pub has_adaptive_team: bool,
    lab: RwLock<Option<Lab>>,
    active_jobs: ActiveJobs,
}

impl LoadedLab {
    pub fn new(settings: Settings, machine: Machine, has_adaptive_team: bool) -> Self {
        Self { settings, machine, has_adaptive_team, lab: None.into(), active_jobs: ActiveJobs::default() }
    }

    /// Returns a lab with `agent_count` agents if the team is adaptive, and otherwise this one.
    pub fn adapt_team(self: Arc<Self>, agent_count: usize) -> Result<Arc<Self>, Error> {
        if !self.has_adaptive_team {
            return Ok(self);
        }
        let mut settings = self.settings.clone();
        settings.team = Team::plain(agent_count)?;
        Ok(Arc::new(Self::new(settings, self.machine, false)))
    }

    /// Runs `call` concurrently with other shared calls.
    pub fn run_shared<T>(
        &self,
        context: &JobContext,
        call: impl FnOnce(&Lab) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let _registration = self.active_jobs.register_job(context);
        loop {
            if let Some(lab) = &*self.lab.read().unwrap_or_else(PoisonError::into_inner) {
                return call(lab);
            }
            self.create_lab(&mut self.lab.write().unwrap_or_else(PoisonError::into_inner), context)?;
        }
    }

    /// Runs `call` after the other calls have finished.
    pub fn run_exclusive<T>(
        &self,
        context: &JobContext,
        call: impl FnOnce(&mut Lab) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let _registration = self.active_jobs.register_job(context);
        call(self.create_lab(&mut self.lab.write().unwrap_or_else(PoisonError::into_inner), context)?)
    }

    fn create_lab<'a>(&self, slot: &'a mut Option<Lab>, context: &JobContext) -> Result<&'a mut Lab, Error> {
        if let Some(lab) = slot {
            return Ok(lab);
        }
        let warnings = [self.machine.collect_warnings(), self.settings.collect_warnings()].concat();
        warnings.iter().for_each(|warning| context.note(warning));
        Ok(slot.insert(Lab::new_with_progress(
            self.settings.clone(),
            self.machine,
            self.active_jobs.clone(),
        )?))
    }
}

/// The jobs that are using a `Lab`. They all show its downloads, which continue until all are cancelled.
#[derive(Clone, Default)]
struct ActiveJobs(Arc<Mutex<Vec<JobContext>>>);

/// Removes a job from [`ActiveJobs`] on drop.
struct Registration<'a>(&'a ActiveJobs, &'a JobContext);

impl ActiveJobs {
    fn register_job<'a>(&'a self, context: &'a JobContext) -> Registration<'a> {
        lock_mutex(&self.0).push(context.clone());
        Registration(self, context)
    }
}

impl Drop for Registration<'_> {
    fn drop(&mut self) {
        lock_mutex(&self.0.0).retain(|context| !context.is_same_job(self.1));
    }
}

impl Progress for ActiveJobs {
    fn start(&self, label: &str, total_bytes: u64) {
        lock_mutex(&self.0).iter().for_each(|context| context.start(label, total_bytes));
    }

    fn advance(&self, bytes: u64) {
        lock_mutex(&self.0).iter().for_each(|context| context.advance(bytes));
    }

    fn finish(&self) {
        lock_mutex(&self.0).iter().for_each(JobContext::finish);
    }

    fn is_cancelled(&self) -> bool {
        lock_mutex(&self.0).iter().all(JobContext::is_cancelled)
    }
}
