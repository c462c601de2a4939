# The end of a Slurm job script of your own. Source it, as scripts/requeue.sh, right after `srun ... &`.
#
# It forwards Slurm's time-limit warning (SIGUSR1) to srun, waits for the run to save and exit, and requeues the job.
# On SIGTERM the run also saves, but the job is not requeued.
# To replace the requeue, define a function named after_time_limit_warning first.
step=$!
warned=
cancelled=
trap 'warned=1; kill -USR1 $step 2>/dev/null || true' USR1
# srun would kill its tasks on SIGTERM.
trap 'cancelled=1; kill -USR1 $step 2>/dev/null || true' TERM
# A trapped signal ends `wait` early, so wait again until srun has gone.
while kill -0 $step 2>/dev/null; do wait $step || true; done
wait $step && exit
status=$?
[[ $warned && ! $cancelled ]] || exit $status
if declare -F after_time_limit_warning >/dev/null; then
    after_time_limit_warning
else
    scontrol requeue "$SLURM_JOB_ID"
fi
exit $status
