#!/bin/sh
# Does for trial.yaml, once, what three operators would each do for themselves.
set -eu
cd /state
export EPSILO_WITNESSES=/state/witnesses

if [ ! -e password ]; then
    password=$(python -c 'import secrets; print(secrets.token_urlsafe(12))')
    epsilo coordinator init --home coordinator --address coordinator:8443
    echo "$password" | epsilo coordinator password trial --home coordinator
    epsilo synth --patients 500 --seed 0 --out new-reports.csv --study study.toml
    seed=0
    for name in utah iowa; do
        epsilo coordinator invite $name --home coordinator --out $name.invite
        epsilo registry init $name --home $name --max-epsilon 8 --delta 1e-5
        epsilo synth --patients 1500 --registries 1 --seed $((seed += 1)) --out $name.csv
        epsilo registry add $name.csv --home $name --dataset pathology
        echo "$password" | epsilo registry password trial --home $name
    done
    epsilo registry trust "$(epsilo registry fingerprint --home iowa)" --home utah
    epsilo registry trust "$(epsilo registry fingerprint --home utah)" --home iowa
    echo "$password" >password
fi
echo "Sign in as trial, with the password $(cat password), at localhost:8480, 8481 and 8482."
