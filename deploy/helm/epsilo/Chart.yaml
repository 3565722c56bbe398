apiVersion: v2
name: epsilo
description: An Epsilo registry or coordinator
version: 0.1.0
appVersion: 0.1.0.dev0
