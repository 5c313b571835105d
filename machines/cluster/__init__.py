"""Boxes on the nodes of a Ray cluster.

     the program (the driver)        its gateway process            each node
     backend, roster, member  ---->  gateway_main  --- Ray --->  envoy, station
     cell <-> remote_machine  <===>  relay, pump   <== wire ==>  pump <-> VM
                                                   (or calls)

Only the gateway and the nodes import Ray. All three run the very same code, so what they say needs no version.
"""
