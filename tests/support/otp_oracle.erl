#!/usr/bin/env escript
%% Runs supervision scenarios on real OTP, for test_against_otp.py.
%% It reads one term {Tree, Steps} at a time, and writes a line of events for the start, for each
%% step and for the final stop, then "end".
-module(otp_oracle).
-mode(compile).
-export([main/1, init/1, handle_call/3, handle_cast/2, terminate/2, log/2, start/1]).

main(_) ->
    process_flag(trap_exit, true),
    logger:remove_handler(default),
    logger:add_handler(oracle, ?MODULE, #{}),
    ets:new(trace, [named_table, public, ordered_set]),
    ets:new(failures, [named_table, public]),
    serve().

serve() ->
    case io:read("") of
        {ok, {Tree, Steps}} ->
            ets:delete_all_objects(failures),
            {ok, _} = start(Tree),
            report(),
            [begin note(step(Step), []), settle(), report() end || Step <- Steps],
            catch gen_server:stop(root, shutdown, infinity),
            report(),
            io:format("end~n"),
            serve();
        eof -> ok
    end.

start({worker, Name, _, _}) ->
    gen_server:start_link({local, Name}, ?MODULE, {worker, Name}, []);
start({supervisor, Name, _, Flags, Children}) ->
    supervisor:start_link({local, Name}, ?MODULE, {supervisor, Flags, Children}).

spec({worker, Name, Restart, Significant} = Node) ->
    #{id => Name, start => {?MODULE, start, [Node]}, restart => Restart, significant => Significant};
spec({supervisor, Name, Restart, _, _} = Node) ->
    #{id => Name, start => {?MODULE, start, [Node]}, restart => Restart, type => supervisor}.

step({fail_starts, Name, Count}) -> ets:insert(failures, {Name, Count}), "=ok";
step({How, Name}) ->
    case whereis(Name) of
        undefined -> "=absent";
        Pid ->
            Monitor = monitor(process, Pid),
            case How of kill -> exit(Pid, kill); _ -> gen_server:cast(Pid, How) end,
            receive {'DOWN', Monitor, _, _, _} -> "=ok" end
    end;
step({start_child, Parent, Node}) -> outcome(catch supervisor:start_child(Parent, spec(Node)));
step({stop_child, Parent, Name}) -> outcome(catch supervisor:terminate_child(Parent, Name));
step({Command, Parent, Name}) -> outcome(catch supervisor:Command(Parent, Name)).

outcome(ok) -> "=ok";
outcome({ok, _}) -> "=ok";
outcome({'EXIT', {noproc, _}}) -> "=absent";
outcome({error, not_found}) -> "=absent";
outcome({error, {already_started, _}}) -> "=refused";
outcome({error, Why}) when Why == running; Why == already_present -> "=refused";
outcome({error, _}) -> "=failed".

%% The tree has settled when two looks in a row find the same processes, all alive.
settle() -> settle(none).
settle(Before) ->
    case catch look(whereis(root)) of
        {'EXIT', _} -> settle(none);
        Before -> [note("up ~s", [Name]) || {Name, _} <- lists:sort(Before)];
        Now -> settle(Now)
    end.

look(undefined) -> [];
look(Pid) ->
    {registered_name, Name} = process_info(Pid, registered_name),
    [{Name, Pid} | lists:append([look_at(Child) || Child <- supervisor:which_children(Pid)])].

look_at({_, undefined, _, _}) -> [];
look_at({_, Pid, supervisor, _}) when is_pid(Pid) -> look(Pid);
look_at({Name, Pid, worker, _}) when is_pid(Pid) -> true = is_process_alive(Pid), [{Name, Pid}].

note(Format, Arguments) ->
    ets:insert(trace, {erlang:unique_integer([monotonic]), io_lib:format(Format, Arguments)}).

report() ->
    io:format("~s~n", [lists:join(",", [Line || {_, Line} <- ets:tab2list(trace)])]),
    ets:delete_all_objects(trace).

log(#{msg := {report, #{label := {supervisor, shutdown}, report := Report}}}, _) ->
    reached_max_restart_intensity = proplists:get_value(reason, Report),
    {local, Name} = proplists:get_value(supervisor, Report),
    note("gave_up ~s", [Name]);
log(_, _) -> ok.

init({supervisor, {Strategy, Intensity, AutoShutdown}, Children}) ->
    Flags = #{strategy => Strategy, intensity => Intensity, period => 3600, auto_shutdown => AutoShutdown},
    {ok, {Flags, [spec(Child) || Child <- Children]}};
init({worker, Name}) ->
    process_flag(trap_exit, true),
    case ets:lookup(failures, Name) of
        [{_, Count}] when Count > 0 ->
            ets:insert(failures, {Name, Count - 1}),
            note("fail ~s", [Name]),
            {stop, no_start};
        _ ->
            note("start ~s", [Name]),
            {ok, Name}
    end.

handle_call(_, _, Name) -> {reply, ok, Name}.

handle_cast(crash, Name) -> {stop, crashed, Name};
handle_cast(exit, Name) -> {stop, normal, Name}.

terminate(crashed, _) -> ok;
terminate(_, Name) -> note("stop ~s", [Name]).
