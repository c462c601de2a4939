# Sourced by the example jobs after `srun ... &`. It passes Slurm's warning on, waits for the save, and requeues the job.
step=$!
warned=
trap 'warned=1; kill -USR1 $step 2>/dev/null || true' USR1
trap 'kill -TERM $step 2>/dev/null || true' TERM
while kill -0 $step 2>/dev/null; do wait $step || true; done
wait $step && exit
status=$?
[[ -z $warned ]] || scontrol requeue "$SLURM_JOB_ID"
exit $status
