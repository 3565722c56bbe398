#!/bin/bash
# sbatch registry.sbatch IMAGE.sif STATE BACKUPS [options of `epsilo registry run`]
# A study goes on where the last job left it, so submit this as often as the study needs.
#SBATCH --job-name=epsilo-registry
#SBATCH --dependency=singleton
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:TERM@60
#SBATCH --time=12:00:00
#SBATCH --cpus-per-task=4
#SBATCH --mem=16G
set -eu

image=${1:?Give the image, the state folder and the backup folder}
state=${2:?Give the state folder}
backups=${3:?Give the backup folder}
shift 3

options=(--containall --bind "$state:/state" --bind "$backups:/backup")
options+=(--env "OMP_NUM_THREADS=${SLURM_CPUS_PER_TASK:-1}")
if [[ -n ${CUDA_VISIBLE_DEVICES:-} ]]; then # sbatch --gpus=1
    options+=(--nv)
    export APPTAINERENV_CUDA_VISIBLE_DEVICES=$CUDA_VISIBLE_DEVICES
fi
exec apptainer run "${options[@]}" "$image" registry run "$@"
